/** From rows and columns to pixels, for the scopes that are open now. */

import { clamp } from "../dom";
import type { Member, Tree } from "./scene";
import { textWidth } from "./text";

export interface Rect {
  x: number;
  y: number;
  w: number;
  h: number;
}

/** A cell's place. A long graph is cut into strips that stand side by side, like a newspaper's columns. */
export interface Place extends Rect {
  strip: number;
}

export interface Box extends Place {
  member: Member;
  /** The width of the node that is docked on its right side. */
  dock: number;
}

export interface Arrangement {
  bounds: Rect;
  strips: Rect[];
  /** Nodes and closed groups. */
  boxes: Map<Member, Box>;
  /** Open groups, outer ones first. */
  frames: Map<Member, Box>;
  /** For each open group, its cells. */
  cells: Map<number, Place[]>;
}

export const CARD = 38;
export const GAP = 30;
const CARD_WIDTH = 208;
const NOTE = 56;
const FRAME = { side: 16, top: 6, bottom: 0 };
const GUTTER = 76;

interface Block {
  w: number;
  h: number;
  /** Where its main line runs, from its left side. */
  axis: number;
  cells?: Rect[];
}

function dockWidth(tree: Tree, member: Member): number {
  const docked = tree.docked.get(member);
  return docked === undefined ? 0 : Math.max(42, textWidth(tree.item(docked).title, "detail") + 16);
}

function card(tree: Tree, member: Member): Block {
  const item = tree.item(member);
  const [name, title] = [textWidth(tree.label(member), "name"), textWidth(item.title, "detail")];
  const text = "end" in item ? Math.max(name, title) + 12 : Math.max(name + (member < 0 ? 22 : 0), title + NOTE);
  const needed = clamp(text, 0, 240) + 24 + dockWidth(tree, member);
  // Few widths, so that the sides of a column line up.
  const w = "end" in item ? Math.max(110, needed) : CARD_WIDTH + Math.max(0, Math.ceil((needed - CARD_WIDTH) / 28)) * 28;
  return { w, h: CARD, axis: w / 2 };
}

/** The longest column stays put, and the others pack towards it from both sides. */
function spread(rows: number[][], columns: number[], blocks: Block[]): number[] {
  const weight: number[] = [];
  const left: [number, number][][] = [];
  const right: [number, number][][] = [];
  columns.forEach((column, cell) => (weight[column] = (weight[column] ?? 0) + blocks[cell].h));
  for (const row of rows) {
    row.slice(1).forEach((b, index) => {
      const a = row[index];
      const distance = blocks[a].w - blocks[a].axis + blocks[b].axis + (blocks[a].w || blocks[b].w ? 22 : 12);
      (left[columns[b]] ??= []).push([columns[a], distance]);
      (right[columns[a]] ??= []).push([columns[b], distance]);
    });
  }
  const main = weight.reduce((best, value, column) => (value > weight[best] ? column : best), 0);
  const x = weight.map(() => -Infinity);
  for (let c = main; c < x.length; c++) x[c] = (left[c] ?? []).reduce((at, [other, d]) => Math.max(at, x[other] + d), 0);
  for (let c = main - 1; c >= 0; c--) x[c] = (right[c] ?? []).reduce((at, [other, d]) => Math.min(at, x[other] - d), 0);
  return x;
}

export function enclose(rects: Rect[]): Rect {
  if (!rects.length) return { x: 0, y: 0, w: 1, h: 1 };
  let [x, y, right, bottom] = [Infinity, Infinity, -Infinity, -Infinity];
  for (const r of rects) {
    x = Math.min(x, r.x);
    y = Math.min(y, r.y);
    right = Math.max(right, r.x + r.w);
    bottom = Math.max(bottom, r.y + r.h);
  }
  return { x, y, w: right - x, h: bottom - y };
}

export function overlap(a: Rect, b: Rect): boolean {
  return a.x <= b.x + b.w && b.x <= a.x + a.w && a.y <= b.y + b.h && b.y <= a.y + a.h;
}

export function grown(rect: Rect, x: number, y = x): Rect {
  return { x: rect.x - x, y: rect.y - y, w: rect.w + 2 * x, h: rect.h + 2 * y };
}

function measure(tree: Tree, index: number, open: Set<Member>, known: Map<Member, Block>): Rect[] {
  const { members, rows, columns } = tree.scene.groups[index];
  const blocks = rows.map((_, cell): Block => {
    const member = members[cell];
    if (member === undefined) return { w: 0, h: 0, axis: 0 };
    known.set(member, open.has(member) ? frame(tree, member, measure(tree, ~member, open, known)) : card(tree, member));
    return known.get(member)!;
  });
  const byRow: number[][] = [];
  rows.forEach((row, cell) => (byRow[row] ??= []).push(cell));
  const lines = byRow.filter(Boolean).map((row) => row.sort((a, b) => columns[a] - columns[b]));
  const x = spread(lines, columns, blocks);
  const cells: Rect[] = [];
  let y = 0;
  for (const row of lines) {
    const tallest = row.reduce((most, cell) => Math.max(most, blocks[cell].h), 0);
    for (const cell of row) {
      const { w, h, axis } = blocks[cell];
      cells[cell] = { x: x[columns[cell]] - axis, y, w, h: h || tallest };
    }
    y += tallest + GAP;
  }
  return cells;
}

function frame(tree: Tree, member: Member, cells: Rect[]): Block {
  const inner = enclose(cells);
  const top = cells.some((cell) => cell.y === 0 && cell.w) ? GAP + FRAME.top : FRAME.top;
  const bottom = cells.some((cell) => cell.y + cell.h === inner.h && cell.w) ? FRAME.side : FRAME.bottom;
  // The title stays clear of the edge that comes in on the main line.
  const axis = Math.max(FRAME.side - inner.x, Math.min(textWidth(tree.label(member), "name"), 200) + 50);
  const moved = cells.map((cell) => ({ ...cell, x: cell.x + axis, y: cell.y + top }));
  return { w: axis + inner.x + inner.w + FRAME.side, h: inner.h + top + bottom, axis, cells: moved };
}

/** Each of `breaks` is a row of the whole graph that starts a new strip. */
export function arrange(tree: Tree, open: Set<Member>, breaks: number[]): Arrangement {
  const known = new Map<Member, Block>();
  const top = measure(tree, 0, open, known);
  const stripOf = tree.scene.groups[0].rows.map((row) => breaks.filter((start) => row >= start).length);
  const strips: Rect[] = [];
  const shifts = [0, ...breaks].map((_, strip) => {
    const extent = enclose(top.filter((_, cell) => stripOf[cell] === strip));
    const x = strip ? strips[strip - 1].x + strips[strip - 1].w + GUTTER : 0;
    strips.push({ ...extent, x, y: 0 });
    return { x: x - extent.x, y: -extent.y };
  });
  const bounds = grown(enclose(strips), 8, breaks.length ? GAP + 8 : 8);
  const result: Arrangement = { bounds, strips, boxes: new Map(), frames: new Map(), cells: new Map() };
  const moved = (cell: Rect, by: { x: number; y: number }, strip: number) => ({ x: cell.x + by.x, y: cell.y + by.y, w: cell.w, h: cell.h, strip });
  const settle = (index: number, places: Place[]) => {
    result.cells.set(index, places);
    tree.scene.groups[index].members.forEach((member, cell) => {
      const [place, inner] = [places[cell], known.get(member)!.cells];
      (inner ? result.frames : result.boxes).set(member, { x: place.x, y: place.y, w: place.w, h: place.h, strip: place.strip, member, dock: dockWidth(tree, member) });
      if (inner) settle(~member, inner.map((each) => moved(each, place, place.strip)));
    });
  };
  settle(0, top.map((cell, index) => moved(cell, shifts[stripOf[index]], stripOf[index])));
  return result;
}

/** The cuts that show the whole graph largest in a window; none if it would be too small to read even so. */
export function bestBreaks(tree: Tree, open: Set<Member>, window: { w: number; h: number }, readable: number): number[] {
  const { rows } = tree.scene.groups[0];
  if (new Set(rows).size * GAP * readable > 6 * window.h) return [];
  const single = arrange(tree, open, []);
  const tops: number[] = [];
  const crowd: number[] = [];
  single.cells.get(0)!.forEach((cell, index) => {
    tops[rows[index]] = cell.y;
    crowd[rows[index]] = (crowd[rows[index]] ?? 0) + 1;
  });
  // Each cell of the row above a cut sends a wire across the gutter.
  const crossing = (row: number) => crowd[row - 1] ?? 1;
  const zoom = ({ bounds }: Arrangement) => Math.min(1, window.w / bounds.w, window.h / bounds.h);
  const cuts = (count: number, wireCost: number) =>
    Array.from({ length: count - 1 }, (_, cut) => {
      const cost = (row: number) => Math.abs(tops[row] - (single.bounds.h * (cut + 1)) / count) + wireCost * crossing(row);
      return tops.reduce((found, _, row) => (row && cost(row) < cost(found) ? row : found), tops.length - 1);
    });
  let best = { breaks: [] as number[], merit: zoom(single) < readable ? 0 : zoom(single) };
  for (let count = 2; count <= 6 && single.bounds.h * readable < 6 * window.h; count++) {
    for (const breaks of [cuts(count, 110), cuts(count, 20)]) {
      if (breaks.includes(0) || new Set(breaks).size < breaks.length) continue;
      const reached = zoom(arrange(tree, open, breaks));
      const merit = breaks.reduce((left, row) => left * 0.96 * 0.88 ** (Math.min(crossing(row), 3) - 1), reached);
      if (reached >= readable && merit > best.merit) best = { breaks, merit };
    }
  }
  return best.breaks;
}

/** The SVG elements of boxes, frames and wires. */

import { svg } from "../dom";
import type { Box, Rect } from "./arrange";
import { type Marks, type Member, own, type Paint, type Tree } from "./scene";
import { fitted, textWidth } from "./text";
import type { Wire } from "./wires";

const UNPAINTED = "#8c96a3";

/** How the graph looks now, apart from where things are. */
export class Look {
  private readonly rank: Map<string, number>;

  constructor(
    readonly tree: Tree,
    readonly marks: Marks,
    readonly paint: Paint,
    readonly selection: Set<string>,
  ) {
    this.rank = new Map(paint.worstFirst?.map((name, index) => [name, index]));
  }

  /** The names that a click on a member selects. */
  names(member: Member): string[] {
    const names = this.tree.layers(member).map((node) => this.tree.item(node).name);
    return names.map((name) => own(this.marks.owners, name) ?? name);
  }

  selected(member: Member): "all" | "some" | undefined {
    const names = this.selection.size ? this.names(member) : [];
    const count = names.filter((name) => this.selection.has(name)).length;
    return count ? (count === names.length ? "all" : "some") : undefined;
  }

  /** How many of a member's layers have each colour, in the legend's order. */
  shares(member: Member): [string, number][] {
    const counts = this.paint.colours.map(() => 0);
    for (const node of this.tree.layers(member)) {
      const index = own(this.paint.nodes, this.tree.item(node).name);
      if (index !== undefined) counts[index]++;
    }
    return counts.flatMap((count, index): [string, number][] => (count ? [[this.paint.colours[index], count]] : []));
  }

  /** A scope takes its worst colour on a scale, and else that of the legend's first entry that it holds. */
  colour(member: Member): string {
    return this.shares(member).at(this.paint.worstFirst ? -1 : 0)?.[0] ?? UNPAINTED;
  }

  /** The style of a member's card. On a scale the worst are filled most, so that they stand out in both themes. */
  fill(member: Member): string {
    const { colours, worstFirst } = this.paint;
    const colour = this.colour(member);
    const heat = Math.max(0, colours.indexOf(colour)) / (colours.length - 1);
    return `--colour:${colour}${worstFirst ? `;--strength:${(0.6 + 2.2 * heat).toFixed(2)}` : ""}`;
  }

  note(member: Member): string {
    const names = this.tree.layers(member).map((node) => this.tree.item(node).name);
    if (!this.paint.notes) return member < 0 ? "" : (own(this.marks.notes, names[0] ?? "") ?? "");
    const rank = (name: string) => this.rank.get(name) ?? Infinity;
    return own(this.paint.notes, names.reduce((worst, name) => (rank(name) < rank(worst) ? name : worst), names[0])) ?? "";
  }
}

const rect = (style: string, { x, y, w, h }: Rect, rx: number, fill?: string) =>
  svg("rect", { class: style, x, y, width: w, height: h, rx, style: fill });

const text = (style: string, x: number, y: number, content: string) => content && svg("text", { class: style, x, y }, content);

function clickable(look: Look, member: Member, kind: string, ...children: (SVGElement | string | false)[]): SVGGElement {
  const { name, title } = look.tree.item(member);
  const attributes = { class: kind, "data-member": member, "data-name": name, "data-selected": look.selected(member) };
  const count = member < 0 ? `${look.tree.layers(member).length} layers` : "";
  const hint = [name, title, count, look.note(member)].filter(Boolean).join("\n");
  return svg("g", attributes, svg("title", {}, hint), ...children);
}

function toggle(x: number, y: number, open: boolean): SVGGElement {
  const sign = svg("path", { d: `M${x + 4.5} ${y + 8}h7${open ? "" : "m-3.5 -3.5v7"}` });
  return svg("g", { class: "qw-toggle" }, svg("title", {}, open ? "Close" : "Open"), rect("", { x, y, w: 16, h: 16 }, 4), sign);
}

export function drawBox(look: Look, box: Box): SVGGElement {
  const { tree } = look;
  const { member, x, y, h } = box;
  const item = tree.item(member);
  const w = box.w - box.dock;
  const body = { x, y, w, h };
  if ("end" in item) {
    const name = text("qw-name qw-middle", x + w / 2, y + 16, fitted(item.name, "name", w - 24));
    const title = text("qw-detail qw-middle", x + w / 2, y + 30, fitted(item.title, "detail", w - 24));
    return clickable(look, member, "qw-end", rect("qw-card", body, h / 2), name, title);
  }
  const [fill, note] = [look.fill(member), look.note(member)];
  const noted = note ? textWidth(note, "detail") + 10 : 0;
  const labels = [
    text("qw-name", x + 14, y + 16, fitted(tree.label(member), "name", w - (member < 0 ? 44 : 22))),
    text("qw-detail", x + 14, y + 30, fitted(item.title, "detail", w - 22 - noted)),
    text("qw-note", x + w - 8, y + 30, note),
  ];
  const card = rect("qw-card", body, 6, fill);
  if (member < 0) {
    const behind = rect("qw-card qw-behind", { x: x + 4, y: y + 4, w, h }, 6, fill);
    const parts = [behind, card, ...stripe(look.shares(member), body), ...labels, toggle(x + w - 21, y + 4, false)];
    return clickable(look, member, "qw-scope", ...parts);
  }
  const node = clickable(look, member, "qw-node", card, ...stripe([[look.colour(member), 1]], body), ...labels);
  const docked = tree.docked.get(member);
  if (docked === undefined) return node;
  const side = rect("qw-card", { x: x + w + 2, y, w: box.dock - 2, h }, 6, look.fill(docked));
  const title = text("qw-detail qw-middle", x + w + 1 + box.dock / 2, y + 23, tree.item(docked).title);
  return svg("g", {}, clickable(look, docked, "qw-node", side, title), node);
}

function stripe(shares: [string, number][], { x, y, h }: Rect): SVGRectElement[] {
  const unit = (h - 10) / shares.reduce((sum, [, count]) => sum + count, 0);
  let top = y + 5;
  return shares.map(([colour, count]) => {
    top += count * unit;
    return rect("qw-stripe", { x: x + 4, y: top - count * unit, w: 5, h: count * unit }, 1.5, `--colour:${colour}`);
  });
}

export function drawFrame(look: Look, box: Box): SVGGElement {
  const { member, x, y } = box;
  const label = fitted(look.tree.label(member), "name", 200);
  const grip = rect("qw-grip", { x, y, w: textWidth(label, "name") + 38, h: 28 }, 8);
  const title = text("qw-name", x + 28, y + 18, label);
  return clickable(look, member, "qw-frame", rect("qw-card", box, 9), grip, title, toggle(x + 6, y + 6, true));
}

export function drawWire(look: Look, wire: Wire): SVGGElement {
  const { entry, to } = wire;
  const edge = look.tree.scene.edges[wire.edge];
  const badge = look.marks.badges[wire.edge];
  const lit = look.selected(edge.from) || look.selected(edge.to) ? " qw-lit" : "";
  const source = look.tree.item(edge.from).name;
  const group = svg(
    "g",
    { class: `qw-wire${badge ? " qw-marked" : ""}${lit}`, "data-source": wire.stub ? edge.from : undefined },
    svg("title", {}, `${source}\n${edge.shape}`),
    svg("path", { class: "qw-line", d: lit ? wire.whole() : wire.path() }),
    svg("path", { class: "qw-head", d: `M${entry - 3.5} ${to.y - 5}h7l-3.5 5z` }),
  );
  const y = to.y - 21;
  if (wire.stub) {
    group.append(text("qw-stub", entry - 4, y + 6, `↳ ${fitted(source, "name", 120)}`));
    return group;
  }
  const w = badge ? textWidth(badge, "badge") + 10 : 0;
  if (badge) group.append(rect("qw-badge", { x: entry - w / 2, y, w, h: 13 }, 6.5), text("qw-badge-text", entry, y + 10, badge));
  if (wire.speaks) group.append(text("qw-shape", entry + w / 2 + 6, y + 10, edge.shape));
  return group;
}

/** From afar, text can't be read: one path per colour keeps panning fast. */
export function drawOverview(look: Look, frames: Box[], wires: Wire[], boxes: Box[]): SVGElement[] {
  const outline = ({ x, y, w, h }: Rect) => `M${x} ${y}h${w}v${h}h${-w}z`;
  const fills = new Map<string, string>();
  for (const box of boxes) {
    const colour = look.selected(box.member) ? "var(--qw-ink)" : look.colour(box.member);
    fills.set(colour, (fills.get(colour) ?? "") + outline(box));
  }
  return [
    svg("path", { class: "qw-far-frames", d: frames.map(outline).join("") }),
    svg("path", { class: "qw-far-wires", d: wires.map((wire) => wire.path()).join("") }),
    ...[...fills].map(([colour, d]) => svg("path", { class: "qw-far", d, style: `fill:${colour}` })),
  ];
}

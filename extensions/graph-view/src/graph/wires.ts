/** The paths of the edges between what is showing. */

import { clamp } from "../dom";
import { type Arrangement, type Box, enclose, GAP, grown, type Place, type Rect } from "./arrange";
import { type Member, STUB, type Tree } from "./scene";

export interface Wire extends Rect {
  edge: number;
  from: Box;
  to: Box;
  /** Too long to draw: a tag at the reader names the source. */
  stub: boolean;
  /** Only the part that no earlier wire from its source has drawn, and so for its extent. Hundreds may share a trunk. */
  path(): string;
  /** From the source on, for a highlight. */
  whole(): string;
  /** Where it enters its reader. */
  entry: number;
  /** Whether it is the one, of the wires from its source, that says the shape. */
  speaks: boolean;
}

const CORNER = 10;
const centre = (place: Rect) => place.x + place.w / 2;

/** The box in which a node shows: its own, its host's, or that of the outermost closed scope around it. */
export function boxOf(tree: Tree, { boxes }: Arrangement, member: Member): Box | undefined {
  return boxes.get(tree.host(member)) ?? boxes.get(tree.around(member).find((group) => boxes.has(group)) ?? NaN);
}

export function wire(tree: Tree, arrangement: Arrangement): Wire[] {
  const inputs = new Map<Box, { edge: number; from: Box; via: Place[]; stub: boolean }[]>();
  tree.scene.edges.forEach(({ from: source, to: target, route = [] }, edge) => {
    const [from, to] = [boxOf(tree, arrangement, source)!, boxOf(tree, arrangement, target)!];
    if (from === to || inputs.get(to)?.some((known) => known.from === from)) return;
    const via: Place[] = [];
    let stub = false;
    for (let at = 0; at < route.length; at += 2) {
      const cells = arrangement.cells.get(route[at]);
      if (cells && route[at + 1] === STUB) stub = true;
      else if (cells) via.push(cells[route[at + 1]]);
    }
    if (!inputs.has(to)) inputs.set(to, []);
    inputs.get(to)!.push({ edge, from, via, stub });
  });

  const rightmost = new Map<Box, number>();
  for (const [to, incoming] of inputs) {
    for (const { from, via, stub } of incoming) {
      const next = via.find((place) => place.h > 0) ?? to;
      if (!stub) rightmost.set(from, Math.max(rightmost.get(from) ?? -Infinity, centre(next)));
    }
  }

  const wires: Wire[] = [];
  const passed = new Map<Place, Box>();
  const spoken = new Set<Box>();
  const lanes = arrangement.strips.map((): Place[] => []);
  for (const [to, incoming] of inputs) {
    const origin = ({ from, via, stub }: (typeof incoming)[0]) => {
      const last = via.at(-1) ?? from;
      return stub ? Infinity : last.strip < to.strip ? centre(to) : centre(last);
    };
    incoming.sort((a, b) => origin(a) - origin(b));
    const straight = incoming.findIndex((each) => Math.abs(origin(each) - centre(to)) < 1);
    const middle = straight < 0 ? (incoming.length - 1) / 2 : straight;
    const pitch = Math.min(62, (to.w / 2 - 16) / Math.max(middle, incoming.length - 1 - middle, 1));
    incoming.forEach(({ edge, from, via, stub }, index) => {
      const entry = centre(to) + (index - middle) * pitch;
      const all = stub ? [] : [from, ...via];
      const stops = all.slice(via.findLastIndex((place) => passed.get(place) === from) + 1);
      for (const place of stops) passed.set(place, from);
      const end = { x: entry, y: to.y, w: 0, h: 0, strip: to.strip };
      const through = (places: Place[]) => (stub ? `M${entry} ${to.y - 12}V${to.y}` : trace([...places, end], arrangement.strips, lanes));
      const [path, whole] = [() => through(stops), () => through(all)];
      // The shape stands on the wire's right, where no other wire may run.
      const last = index === incoming.length - 1 && index === straight && rightmost.get(from)! <= entry + 1;
      const speaks = last && !stub && !spoken.has(from) && !("end" in tree.item(from.member) || "end" in tree.item(to.member));
      if (speaks) spoken.add(from);
      const crossed = stub || stops[0].strip === to.strip ? [] : arrangement.strips.slice(stops[0].strip, to.strip + 1);
      const { x, y, w, h } = grown(enclose([...stops, end, ...crossed]), GAP);
      wires.push({ x, y, w, h, edge, from, to, stub, path, whole, entry, speaks });
    });
  }
  return wires;
}

function trace([from, ...stops]: Place[], strips: Rect[], lanes: Place[][]): string {
  let previous = from;
  let x = centre(from) + clamp((centre(stops[0]) - centre(from)) / 2, 24 - from.w / 2, from.w / 2 - 24);
  if (stops[0].strip !== from.strip || !from.w) x = centre(from);
  let y = from.y + from.h;
  let path = `M${x} ${y}`;
  for (const stop of stops) {
    if (stop.strip !== previous.strip) {
      const taken = lanes[previous.strip];
      if (!taken.includes(previous)) taken.push(previous);
      path += overGutter(stop, strips[previous.strip], (taken.indexOf(previous) % 5) * 6);
    } else if (stop.x !== x) {
      const start = Math.max(y, stop.y - GAP);
      const middle = (start + stop.y) / 2 - 3;
      path += `V${start}C${x} ${middle + 6} ${stop.x} ${middle - 6} ${stop.x} ${stop.y}`;
    }
    [x, y, previous] = [stop.x, stop.y + stop.h, stop];
    path += `V${y}`;
  }
  return path;

  function overGutter(stop: Place, strip: Rect, lane: number): string {
    const [below, side, above, r] = [strip.h + 16 + lane, strip.x + strip.w + 34 + lane, -GAP - 2 - lane, CORNER];
    return `V${below - r}q0 ${r} ${r} ${r}H${side - r}q${r} 0 ${r} ${-r}V${above + r}q0 ${-r} ${r} ${-r}H${stop.x - r}q${r} 0 ${r} ${r}`;
  }
}

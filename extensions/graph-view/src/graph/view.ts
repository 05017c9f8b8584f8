/** One graph on the screen. Only what is near the window is in the DOM. */

import { svg } from "../dom";
import { type Arrangement, arrange, bestBreaks, type Box, enclose, grown, overlap, type Rect } from "./arrange";
import { Camera, READABLE } from "./camera";
import { drawBox, drawFrame, drawOverview, drawWire, Look } from "./draw";
import { Minimap } from "./minimap";
import { type Marks, type Member, type Paint, type Scene, Tree } from "./scene";
import { boxOf, type Wire, wire } from "./wires";

const SMALLEST_DETAILED_ZOOM = 0.3;
const MOST_DETAILED_BOXES = 700;
const FOCUS_ZOOM = 0.8;

/** Where the user is in a scene. It outlives a view, so that a change of tab keeps the place. */
export interface Position {
  camera: Camera;
  open: Set<Member>;
  breaks: number[];
  /** Until the user moves, the graph fits itself to the window. */
  moved: boolean;
}

export function firstPosition(scene: Scene): Position {
  const open = new Set(scene.groups.flatMap((group, index) => (group.closed ? [] : [~index])));
  return { camera: new Camera(), open, breaks: [], moved: false };
}

/** The same place in a scene that differs only a little, as the Q/DQ graph does after a click. */
export function carriedPosition(scene: Scene, { tree, position }: GraphView): Position | undefined {
  const similar = scene.name === tree.scene.name && Math.abs(scene.nodes.length / tree.scene.nodes.length - 1) < 0.25;
  const lastRow = scene.groups[0].rows.reduce((most, row) => Math.max(most, row), 0);
  if (!similar || !position.moved || position.breaks.some((row) => row > lastRow)) return undefined;
  const names = new Set([...position.open].map((group) => tree.item(group).name));
  const open = new Set(scene.groups.flatMap((group, index) => (names.has(group.name) ? [~index] : [])));
  return { ...position, open, camera: Object.assign(new Camera(), position.camera) };
}

export class GraphView {
  readonly tree: Tree;
  readonly camera: Camera;
  readonly world = svg("g");
  readonly surface = svg("svg", { class: "qw-surface" }, this.world);
  readonly minimap = new Minimap((place) => this.move(() => this.camera.centre(place)));
  arrangement!: Arrangement;
  wires: Wire[] = [];
  look: Look;
  private elements = new Map<Box | Wire, SVGElement>();
  private drawn?: { area: Rect; far: boolean };
  private request = 0;
  private sized = false;
  private wanted: Member[] = [];

  constructor(
    scene: Scene,
    readonly position: Position,
  ) {
    this.tree = new Tree(scene);
    this.camera = position.camera;
    this.look = new Look(this.tree, { notes: {}, badges: {}, owners: {}, focus: [] }, { colours: [], nodes: {} }, new Set());
  }

  restyle(marks: Marks, paint: Paint, selection: Set<string>): void {
    const before = this.look;
    if (marks === before.marks && paint === before.paint && selection === before.selection) return;
    this.look = new Look(this.tree, marks, paint, selection);
    this.invalidate();
    if (String(marks.focus) === String(before.marks.focus)) return;
    this.position.moved = false;
    if (this.sized) this.start();
  }

  resize(w: number, h: number): void {
    if (!w || !h || (this.sized && w === this.camera.w && h === this.camera.h)) return;
    this.camera.x += (w - this.camera.w) / 2;
    Object.assign(this.camera, { w, h });
    this.surface.setAttribute("viewBox", `0 0 ${w} ${h}`);
    this.sized = true;
    if (!this.position.moved) this.start();
    else if (!this.arrangement) this.rearrange();
    this.reveal(this.wanted.splice(0));
    this.draw();
  }

  /** A graph with a focus is one column at one zoom, so that two of them can be compared side by side. */
  private start(): void {
    const focus = this.look.marks.focus.flatMap((name) => this.tree.byName.get(name) ?? []);
    if (!focus.length) return this.home();
    for (const group of focus.flatMap((member) => this.tree.around(member))) this.position.open.add(group);
    this.position.breaks = [];
    this.rearrange();
    const places = focus.map((member) => this.placeOf(member));
    this.camera.zoom = FOCUS_ZOOM;
    this.camera.centre(enclose(places));
    this.camera.include(places[0]);
  }

  /** The whole graph if it can be read so, and else its start. */
  home(least = READABLE): void {
    this.position.breaks = bestBreaks(this.tree, this.position.open, this.camera.room, least && READABLE);
    this.rearrange();
    const first = this.tree.scene.nodes.findIndex((node) => node.end === "input");
    const { bounds } = this.arrangement;
    const start = (first >= 0 && this.arrangement.boxes.get(first)) || bounds;
    this.camera.fit(bounds, least, start);
  }

  move(change: () => void): void {
    change();
    this.position.moved = true;
    this.camera.keep(this.arrangement.bounds);
    this.schedule();
  }

  /** Where a member shows, be it open or closed. */
  placeOf(member: Member): Box {
    return this.arrangement.frames.get(member) ?? boxOf(this.tree, this.arrangement, member)!;
  }

  /** Open or close a scope, which stays under the pointer. */
  toggle(group: Member): void {
    const before = this.placeOf(group);
    if (!this.position.open.delete(group)) this.position.open.add(group);
    this.rearrange();
    const after = this.placeOf(group);
    this.move(() => {
      this.camera.x += (before.x + before.w / 2 - after.x - after.w / 2) * this.camera.zoom;
      this.camera.y += (before.y - after.y) * this.camera.zoom;
      this.camera.include(after);
    });
  }

  openAll(open: boolean): void {
    this.tree.scene.groups.forEach((_, index) => this.position.open[open ? "add" : "delete"](~index));
    this.move(() => this.home());
  }

  /** Open the scopes around members, and bring them into view if they are not. */
  reveal(members: Member[]): void {
    if (!this.sized) this.wanted = members;
    if (!this.sized || !members.length) return;
    const closed = members.flatMap((member) => this.tree.around(member)).filter((group) => !this.position.open.has(group));
    for (const group of closed) this.position.open.add(group);
    if (closed.length) this.position.moved ? this.rearrange() : this.start();
    const places = members.map((member) => this.placeOf(member));
    const area = enclose(places);
    const { x, y, w, h } = this.camera.window;
    const inside = area.x >= x && area.y >= y && area.x + area.w <= x + w && area.y + area.h <= y + h;
    if (inside && this.camera.zoom >= READABLE) return;
    const highest = places.reduce((top, place) => (place.y < top.y ? place : top));
    this.move(() => this.camera.fit(grown(area, 120, 180), READABLE, grown(highest, 0, 90)));
  }

  /** The elements of everything, as for a file. */
  everything(): SVGElement[] {
    const { frames, boxes } = this.arrangement;
    return this.detailed([...frames.values()], this.wires, [...boxes.values()], new Map());
  }

  draw(): void {
    cancelAnimationFrame(this.request);
    this.request = 0;
    if (!this.sized) return;
    const { x, y, zoom, window } = this.camera;
    this.world.setAttribute("transform", `translate(${x} ${y}) scale(${zoom})`);
    if (!this.drawn) this.minimap.draw(this.arrangement, this.look);
    this.minimap.show(window);
    const far = zoom < SMALLEST_DETAILED_ZOOM;
    if (this.drawn?.far === far && this.covers(this.drawn.area, window)) return;
    const area = grown(window, window.w / 3, window.h / 2);
    const near = <T extends Rect>(items: Iterable<T>) => [...items].filter((item) => overlap(item, area));
    const parts = [near(this.arrangement.frames.values()), near(this.wires), near(this.arrangement.boxes.values())] as const;
    const plain = far || parts[2].length > MOST_DETAILED_BOXES;
    this.show(plain ? drawOverview(this.look, ...parts) : this.detailed(...parts, this.elements));
    if (this.elements.size > 8 * MOST_DETAILED_BOXES) this.elements.clear();
    this.drawn = { area, far };
  }

  /** Elements that stay are not touched, which spares the browser their text layout. */
  private show(elements: SVGElement[]): void {
    const kept = new Set<Element>(elements);
    for (const child of [...this.world.children]) if (!kept.has(child)) child.remove();
    let next = this.world.firstChild;
    for (const element of elements) {
      if (element === next) next = next.nextSibling;
      else this.world.insertBefore(element, next);
    }
  }

  private covers(area: Rect, { x, y, w, h }: Rect): boolean {
    return x >= area.x && y >= area.y && x + w <= area.x + area.w && y + h <= area.y + area.h && area.w < 3 * w;
  }

  private detailed(frames: Box[], wires: Wire[], boxes: Box[], made: Map<Box | Wire, SVGElement>): SVGElement[] {
    const each = <T extends Box | Wire>(items: T[], draw: (look: Look, item: T) => SVGElement) =>
      items.map((item) => made.get(item) ?? made.set(item, draw(this.look, item)).get(item)!);
    return [...each(frames, drawFrame), ...each(wires, drawWire), ...each(boxes, drawBox)];
  }

  private rearrange(): void {
    this.arrangement = arrange(this.tree, this.position.open, this.position.breaks);
    this.wires = wire(this.tree, this.arrangement);
    this.invalidate();
  }

  private invalidate(): void {
    this.elements.clear();
    this.drawn = undefined;
    this.schedule();
  }

  private schedule(): void {
    this.request ||= requestAnimationFrame(() => this.draw());
  }
}

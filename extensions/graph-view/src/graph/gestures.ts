/** The pointer and the keyboard on a graph. */

import { closest, svg } from "../dom";
import { type Box, enclose, overlap } from "./arrange";
import type { Member } from "./scene";
import type { GraphView } from "./view";

export type Select = (names: string[]) => void;
const DRAG = 4;
const DOUBLE_CLICK = 450;

export class Gestures {
  /** The member that the arrow keys start from. */
  private cursor?: Member;
  private lastClick = { member: NaN, time: 0 };

  constructor(
    private readonly view: GraphView,
    private readonly stage: HTMLElement,
    private readonly select: Select,
  ) {
    view.surface.onpointerdown = (event) => this.press(event);
    view.surface.addEventListener("wheel", (event) => this.wheel(event), { passive: false });
  }

  choose(member: Member, extend = false): void {
    const { look } = this.view;
    const names = new Set(look.names(member));
    this.cursor = member;
    if (!extend) this.select([...names]);
    else if (look.selected(member) === "all") this.select([...look.selection].filter((name) => !names.has(name)));
    else this.select([...look.selection, ...names]);
  }

  /** Returns whether the key meant something. */
  key(event: KeyboardEvent): boolean {
    const { view } = this;
    const keys: Record<string, () => void> = {
      ArrowDown: () => this.step(event, (from) => this.below(from)),
      ArrowUp: () => this.step(event, (from) => this.above(from)),
      ArrowLeft: () => this.step(event, (from) => this.beside(from, -1)),
      ArrowRight: () => this.step(event, (from) => this.beside(from, 1)),
      Enter: () => this.enter(),
      Escape: () => this.select([]),
      "+": () => view.move(() => view.camera.zoomAt(1.25)),
      "=": () => keys["+"](),
      "-": () => view.move(() => view.camera.zoomAt(0.8)),
      "0": () => view.move(() => view.home(0)),
    };
    const meant = !(event.ctrlKey || event.metaKey || event.altKey || (event.shiftKey && event.key === "Enter")) && keys[event.key];
    if (meant) meant();
    return Boolean(meant);
  }

  private at(event: MouseEvent): [number, number] {
    const { x, y } = this.view.surface.getBoundingClientRect();
    return [event.clientX - x, event.clientY - y];
  }

  /** The wheel scrolls the page, unless a click has given the graph the focus and there is more of it that way. */
  private wheel(event: WheelEvent): void {
    const zooms = event.ctrlKey || event.metaKey;
    const { camera } = this.view;
    const [{ y, h }, { bounds }] = [camera.window, this.view.arrangement];
    const more = event.deltaY > 0 ? y + h < bounds.y + bounds.h : y > bounds.y;
    const sideways = Math.abs(event.deltaX) > Math.abs(event.deltaY);
    if (!zooms && (document.activeElement !== this.stage || !(more || sideways))) return;
    event.preventDefault();
    const unit = event.deltaMode === WheelEvent.DOM_DELTA_PIXEL ? 1 : 24;
    this.view.move(() => {
      if (zooms) camera.zoomAt(Math.exp(-Math.atan((event.deltaY * unit) / 20) / 5), ...this.at(event));
      else [camera.x, camera.y] = [camera.x - event.deltaX * unit, camera.y - event.deltaY * unit];
    });
  }

  private press(down: PointerEvent): void {
    if (down.button !== 0) return;
    // JupyterLab would take the mouse event that follows as a click on the cell, and the focus with it.
    down.preventDefault();
    this.stage.focus({ preventScroll: true });
    const { view } = this;
    const { surface, camera } = view;
    const [start, origin] = [this.at(down), [camera.x, camera.y]];
    const band = svg("rect", { class: "qw-band" });
    const corner = (point: [number, number]) => ({ x: point[0], y: point[1], w: 0, h: 0 });
    let dragged = false;
    surface.setPointerCapture(down.pointerId);
    surface.onpointermove = (event) => {
      const [x, y] = this.at(event);
      dragged ||= Math.hypot(x - start[0], y - start[1]) > DRAG;
      if (!dragged) return;
      if (!down.shiftKey) return view.move(() => Object.assign(camera, { x: origin[0] + x - start[0], y: origin[1] + y - start[1] }));
      const area = enclose([corner(start), corner([x, y])]);
      for (const [name, value] of Object.entries({ x: area.x, y: area.y, width: area.w, height: area.h })) {
        band.setAttribute(name, String(value));
      }
      surface.append(band);
    };
    surface.onpointerup = surface.onpointercancel = (event) => {
      surface.onpointermove = surface.onpointerup = surface.onpointercancel = null;
      band.remove();
      if (event.type === "pointercancel") return;
      if (!dragged) this.click(down);
      else if (down.shiftKey) this.select([...view.look.selection, ...this.under(start, this.at(event)).flatMap((box) => this.namesIn(box))]);
    };
  }

  private under(...corners: [number, number][]): Box[] {
    const area = enclose(corners.map((corner) => ({ ...this.view.camera.toGraph(...corner), w: 0, h: 0 })));
    return [...this.view.arrangement.boxes.values()].filter((box) => overlap(box, area));
  }

  private namesIn({ member }: Box): string[] {
    return [member, this.view.tree.docked.get(member) ?? member].flatMap((each) => this.view.look.names(each));
  }

  private click(event: PointerEvent): void {
    const { view } = this;
    const source = closest<SVGElement>(event, "[data-source]")?.dataset.source;
    const member = Number(source ?? closest<SVGElement>(event, "[data-member]")?.dataset.member ?? this.under(this.at(event))[0]?.member);
    const extend = event.shiftKey || event.ctrlKey || event.metaKey;
    const again = !extend && member === this.lastClick.member && event.timeStamp - this.lastClick.time < DOUBLE_CLICK;
    this.lastClick = { member: again ? NaN : member, time: event.timeStamp };
    if (Number.isNaN(member)) return extend ? undefined : this.select([]);
    if (member < 0 && (again || closest(event, ".qw-toggle"))) return view.toggle(member);
    if (source) view.reveal([member]);
    this.choose(member, extend);
  }

  /** The member that the user is on: the last one chosen here, unless the selection has moved on. */
  private current(): Member | undefined {
    const { tree, look } = this.view;
    const valid = this.cursor !== undefined && (look.selected(this.cursor) || !look.names(this.cursor).length);
    const member = valid ? this.cursor : tree.byName.get([...look.selection].at(-1) ?? "");
    if (member === undefined) return undefined;
    const shown = this.view.placeOf(member).member;
    return shown === tree.host(member) ? member : shown;
  }

  private enter(): void {
    const member = this.current();
    const scope = member === undefined || member < 0 ? member : this.view.tree.around(member)[0];
    if (scope !== undefined) this.view.toggle(scope);
  }

  private step(event: KeyboardEvent, next: (from: Member) => Member | undefined): void {
    const { view } = this;
    const from = this.current();
    const first = view.tree.byName.size ? view.placeOf(0).member : undefined;
    const member = from === undefined ? first : next(from);
    if (member === undefined || !view.look.names(member).length) return;
    this.cursor = member;
    this.select([...(event.shiftKey ? view.look.selection : []), ...view.look.names(member)]);
    view.move(() => view.camera.include(view.placeOf(member)));
  }

  private nearest(from: Box, boxes: Box[]): Box | undefined {
    const distance = (box: Box) => Math.hypot(box.x + box.w / 2 - from.x - from.w / 2, box.y - from.y);
    return boxes.sort((a, b) => distance(a) - distance(b))[0];
  }

  private below(member: Member): Member | undefined {
    const { view } = this;
    if (view.arrangement.frames.has(member)) return view.placeOf(Math.min(...view.tree.layers(member))).member;
    const box = view.placeOf(member);
    const readers = view.wires.filter((wire) => wire.from === box).map((wire) => wire.to);
    return view.tree.docked.get(member) ?? this.nearest(box, readers)?.member;
  }

  private above(member: Member): Member | undefined {
    const { view } = this;
    if (view.tree.host(member) !== member) return view.tree.host(member);
    const box = view.placeOf(view.arrangement.frames.has(member) ? Math.min(...view.tree.layers(member)) : member);
    const source = this.nearest(box, view.wires.filter((wire) => wire.to === box).map((wire) => wire.from));
    return source && (view.tree.docked.get(source.member) ?? source.member);
  }

  private beside(member: Member, direction: number): Member | undefined {
    const from = this.view.placeOf(member);
    const outwards = (box: Box) => (direction > 0 ? box.x >= from.x + from.w : box.x + box.w <= from.x);
    return this.nearest(from, [...this.view.arrangement.boxes.values()].filter(outwards))?.member;
  }
}

/** A graph with its search box, buttons and minimap, inside an element of the page. */

import { html } from "../dom";
import { Gestures, type Select } from "./gestures";
import { save } from "./save";
import type { Scene } from "./scene";
import { Search } from "./search";
import { GraphView, type Position } from "./view";

const HELP = [
  ["Click, Shift+click", "select, add"],
  ["Shift+drag", "select a box"],
  ["Drag, wheel", "pan"],
  ["Ctrl+wheel, + − 0", "zoom, fit"],
  ["↑ ↓ ← →", "move between layers"],
  ["Enter, double click", "open or close a scope"],
  ["/", "search"],
  ["Space", "quantize or skip (in a notebook)"],
  ["Ctrl+Z, Ctrl+Shift+Z", "undo, redo (in a notebook)"],
];

export class Stage {
  readonly view: GraphView;
  readonly element = html("div", { class: "qw-canvas", tabindex: 0, role: "application" });
  private readonly observer: ResizeObserver;

  constructor(scene: Scene, position: Position, select: Select) {
    const view = (this.view = new GraphView(scene, position));
    const { element } = this;
    const gestures = new Gestures(view, element, select);
    const search = new Search(view.tree, (members) => {
      element.focus({ preventScroll: true });
      view.reveal(members.slice(0, 1));
      if (members.length === 1) gestures.choose(members[0]);
      else if (members.length) select(members.flatMap((member) => view.look.names(member)));
    });
    const button = (label: string, title: string, act: () => void) =>
      Object.assign(html("button", { title, "aria-label": title }, label), { onclick: act });
    const saver = (format: "svg" | "png") =>
      button(format.toUpperCase(), `Save as ${format.toUpperCase()}`, () => save(element, view.everything(), view.arrangement.bounds, scene.name, format));
    const set = (...buttons: HTMLElement[]) => html("span", { class: "qw-set" }, ...buttons);
    const help = html("dl", { class: "qw-facts" }, ...HELP.flatMap(([keys, does]) => [html("dt", {}, keys), html("dd", {}, does)]));
    const tools = html(
      "div",
      { class: "qw-tools" },
      search.element,
      scene.groups.length > 1 && set(button("Open all", "Open all scopes", () => view.openAll(true)), button("Close all", "Close all scopes", () => view.openAll(false))),
      set(
        button("−", "Zoom out", () => view.move(() => view.camera.zoomAt(0.8))),
        button("+", "Zoom in", () => view.move(() => view.camera.zoomAt(1.25))),
        button("Fit", "Fit the whole graph", () => view.move(() => view.home(0))),
      ),
      set(saver("svg"), saver("png")),
      html("details", { class: "qw-popup" }, html("summary", { title: "Mouse and keys" }, "?"), html("div", {}, help)),
    );
    const window = html("div", { class: "qw-window" }, view.surface, view.minimap.element);
    element.setAttribute("aria-label", `The graph of ${scene.name}. Arrow keys move between layers.`);
    element.append(tools, window);
    element.onkeydown = (event) => {
      if (event.target === search.input) return;
      if (event.key === "/") search.input.select(), search.input.focus();
      else if (event.target !== element || !gestures.key(event)) return;
      event.preventDefault();
      event.stopPropagation();
    };
    this.observer = new ResizeObserver(() => view.resize(window.clientWidth, window.clientHeight));
    this.observer.observe(window);
  }

  dispose(): void {
    this.observer.disconnect();
    this.element.remove();
  }
}

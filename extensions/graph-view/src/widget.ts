/** The anywidget front end. It has no state of its own: `workbench/views/live.py` sends each slot's HTML. */

import morphdom from "morphdom";
import type { Plotly } from "./chart";
import { closest, html } from "./dom";
import { Shell } from "./shell";

interface Signal {
  connect(listener: () => void): void;
  disconnect(listener: () => void): void;
}

interface Model {
  widget_manager: { kernel?: { status: string; statusChanged: Signal } };
  send(message: object): void;
  on(event: "msg:custom", listener: (message: Message, buffers: DataView[]) => void): void;
  off(event: "msg:custom", listener: (message: Message, buffers: DataView[]) => void): void;
}

type Message =
  | { type: "slot"; name: string; html: string; data: Record<string, string>; uses: string[]; dropped: string[] }
  | { type: "status"; stale: string[]; busy: boolean; stopped: boolean; progress: string }
  | { type: "selection"; names: string[]; by: string | null }
  | { type: "failure"; html: string }
  | { type: "plotly" };

const ROOT = "";
/** Elements whose children are not Python's to replace. */
const OWNED = ["data-slot", "data-scene", "data-chart"];
const page = globalThis as { workbenchPlotly?: Plotly };

/** plotly.js would hand itself to a module loader, if it saw one. */
function loadPlotly(code: DataView): Plotly {
  const module = { exports: {} };
  new Function("module", "exports", "define", new TextDecoder().decode(code))(module, module.exports, undefined);
  return module.exports as Plotly;
}

function update(element: HTMLElement, content: string): void {
  const wanted = html("div");
  wanted.innerHTML = content;
  morphdom(element, wanted, {
    childrenOnly: true,
    getNodeKey: (node) => (node instanceof HTMLElement && node.dataset.slot ? `slot ${node.dataset.slot}` : undefined),
    onBeforeElUpdated(from, to) {
      if (from instanceof HTMLDetailsElement) to.toggleAttribute("open", from.open);
      if (from.matches("[type=range]:active")) return false;
      if (from === element || !OWNED.some((name) => from.hasAttribute(name) && to.hasAttribute(name))) return true;
      for (const { name } of [...from.attributes]) if (!to.hasAttribute(name)) from.removeAttribute(name);
      for (const { name, value } of to.attributes) from.setAttribute(name, value);
      return false;
    },
  });
}

function render({ model, el }: { model: Model; el: HTMLElement }): () => void {
  const me = String(Math.random());
  const slots = new Map<string, { html: string; uses: string[] }>();
  const data = new Map<string, unknown>();
  const shown = new WeakMap<Element, object>();
  let stale: string[] = [];
  let plotly: Promise<Plotly> | undefined;
  let plotlyArrived: (library: Plotly) => void;

  const body = html("div", { class: "qw-slot", "data-slot": ROOT });
  const [progress, stop, failure] = [html("span"), html("button"), html("div", { class: "qw-failure" })];
  const status = html("div", { class: "qw-status", role: "status", hidden: "" }, progress, stop);
  const root = html("div", { class: "qw-live" }, body, status, failure);
  const command = (name: string) => (failure.replaceChildren(), model.send({ type: "command", name }));
  const shell = new Shell(root, {
    data: (key) => data.get(key),
    plotly: () =>
      (plotly ??= new Promise((resolve) => {
        plotlyArrived = resolve;
        page.workbenchPlotly ? resolve(page.workbenchPlotly) : model.send({ type: "plotly" });
      })),
    selected: (names) => model.send({ type: "select", names, by: me }),
    act(element, action, value) {
      failure.replaceChildren();
      model.send({ type: "act", slot: element.closest<HTMLElement>("[data-slot]")!.dataset.slot, action, value });
    },
  });
  stop.onclick = () => command(stop.textContent!.toLowerCase());
  failure.onclick = (event) => closest(event, "button") && failure.replaceChildren();
  root.onkeydown = (event) => {
    const control = event.ctrlKey || event.metaKey;
    const key = event.key.toLowerCase();
    if (closest(event, "[type=search]")) return;
    if (key === " " && event.target === closest(event, ".qw-canvas")) command("toggle");
    else if (control && (key === "z" || key === "y")) command(key === "y" || event.shiftKey ? "redo" : "undo");
    else return;
    event.preventDefault();
    event.stopPropagation();
  };

  function fill(element: HTMLElement): void {
    const slot = slots.get(element.dataset.slot!);
    if (slot && shown.get(element) !== slot) update(element, slot.html), shown.set(element, slot);
    element.toggleAttribute("data-stale", stale.includes(element.dataset.slot!));
    for (const inner of element.querySelectorAll<HTMLElement>("[data-slot]")) {
      if (inner.parentElement!.closest("[data-slot]") === element) fill(inner);
    }
  }

  function receive(message: Message, buffers: DataView[]): void {
    if (message.type === "slot") {
      for (const name of message.dropped) slots.delete(name);
      slots.set(message.name, message);
      for (const [key, text] of Object.entries(message.data)) if (!data.has(key)) data.set(key, JSON.parse(text));
      const used = new Set([...slots.values()].flatMap((slot) => slot.uses));
      for (const key of data.keys()) if (!used.has(key)) data.delete(key);
      // Only now does the live view replace the picture, which stays if no kernel ever answers.
      if (!root.parentElement) el.append(root);
      fill(body);
      if ([...used].every((key) => data.has(key))) shell.refresh();
    } else if (message.type === "status") {
      stale = message.stale;
      status.hidden = !message.busy && !message.stopped;
      progress.textContent = message.stopped ? "Stopped: faded figures are out of date" : message.progress || "Working…";
      stop.textContent = message.stopped ? "Resume" : "Cancel";
      fill(body);
    } else if (message.type === "selection") {
      if (message.by !== me) shell.showSelection(message.names);
    } else if (message.type === "failure") {
      failure.innerHTML = message.html;
      failure.append(html("button", { "aria-label": "Dismiss" }, "×"));
    } else {
      page.workbenchPlotly ??= loadPlotly(buffers[0]);
      plotlyArrived?.(page.workbenchPlotly);
    }
  }

  const { kernel } = model.widget_manager;
  let ended = false;
  function end(): void {
    if (ended) return;
    ended = true;
    kernel?.statusChanged.disconnect(watch);
    model.off("msg:custom", receive);
    shell.dispose();
    root.remove();
  }
  /** Once the kernel is gone nothing would answer a click, so the saved picture takes over. */
  const watch = () => /dead|restarting|terminating/.test(kernel!.status) && end();

  kernel?.statusChanged.connect(watch);
  model.on("msg:custom", receive);
  model.send({ type: "hello" });
  return () => {
    if (!ended) model.send({ type: "bye" });
    end();
  };
}

export default { render };

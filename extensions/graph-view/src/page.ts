/** A page that holds everything it shows: the report, and JupyterLab's file viewer. */

import type { Plotly } from "./chart";
import { html } from "./dom";
import { own } from "./graph/scene";
import { Shell } from "./shell";

export interface Page {
  html: string;
  /** JSON texts by key, parsed on first use. */
  data: Record<string, string>;
}

/** The inspector's HTML: for each layer, and for no selection. */
interface Inspections {
  layers: Record<string, string>;
  nothing: string;
}

/** For HTML that is in the document already. Returns what ends it. */
export function hydratePage(root: HTMLElement, texts: Page["data"]): () => void {
  const parsed = new Map<string, unknown>();
  const data = (key: string) => parsed.get(key) ?? parsed.set(key, JSON.parse(texts[key])).get(key);
  const inspect = (names: string[]) => {
    const panel = root.querySelector<HTMLElement>("[data-inspections]");
    if (!panel) return;
    const { layers, nothing } = data(panel.dataset.inspections!) as Inspections;
    panel.innerHTML = names.length === 1 ? (own(layers, names[0]) ?? nothing) : nothing;
    if (names.length > 1) {
      const links = names.slice(0, 200).map((name) => html("button", { "data-select": JSON.stringify([name]) }, name));
      panel.replaceChildren(html("h3", {}, `${names.length} layers`), html("div", { class: "qw-links" }, ...links));
    }
    shell.refresh();
  };
  const plotly = async () => (globalThis as { Plotly?: Plotly }).Plotly!;
  const shell = new Shell(root, { data, plotly, selected: inspect, act() {} });
  shell.refresh();
  return () => shell.dispose();
}

/** Fills `host`. Returns what empties it again. */
export function mountPage(host: HTMLElement, page: Page): () => void {
  const root = host.appendChild(html("div", { class: "qw-fill" }));
  root.innerHTML = page.html;
  const dispose = hydratePage(root, page.data);
  return () => (dispose(), root.remove());
}

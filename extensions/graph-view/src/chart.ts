/** A Plotly figure in the page's theme. */

import { html } from "./dom";

export interface Figure {
  data: object[];
  layout: object;
}

interface PlotElement extends HTMLElement {
  on(event: string, listener: (detail: any) => void): void;
  layout: { shapes?: { x0: number; x1: number }[] };
}

export interface Plotly {
  react(element: HTMLElement, data: object[], layout: object, config: object): Promise<PlotElement>;
  purge(element: HTMLElement): void;
}

export interface ChartEvents {
  click(customdata: unknown): void;
  drag(shapes: number[][]): void;
}

const COLOURS = ["#0072b2", "#e69f00", "#009e73", "#cc79a7", "#56b4e9", "#d55e00", "#f0e442"];

function template(host: HTMLElement): object {
  const style = getComputedStyle(host);
  const [ink, muted, line, paper] = ["ink", "muted", "line", "paper"].map((name) => style.getPropertyValue(`--qw-${name}`).trim());
  const axis = { gridcolor: line, zerolinecolor: line, linecolor: line, automargin: true, title: { font: { color: muted }, standoff: 6 } };
  return {
    layout: {
      font: { family: style.fontFamily, size: 11, color: ink },
      title: { font: { size: 13 }, x: 0, xref: "paper", automargin: true },
      paper_bgcolor: "rgba(0,0,0,0)",
      plot_bgcolor: "rgba(0,0,0,0)",
      colorway: COLOURS,
      margin: { l: 8, r: 12, t: 28, b: 8 },
      legend: { orientation: "h", x: 1, xanchor: "right", y: 1, yanchor: "bottom" },
      hoverlabel: { bgcolor: paper, bordercolor: line, font: { color: ink } },
      xaxis: axis,
      yaxis: axis,
    },
  };
}

export class Chart {
  readonly element = html("div");
  private readonly observer = new ResizeObserver(() => this.draw());
  private figure?: Figure;
  private draggable = false;
  private listening = false;

  constructor(
    private readonly plotly: Promise<Plotly>,
    private readonly events: ChartEvents,
  ) {
    this.observer.observe(this.element);
  }

  show(figure: Figure, draggable: boolean): void {
    if (figure === this.figure) return;
    [this.figure, this.draggable] = [figure, draggable];
    this.draw();
  }

  async draw(): Promise<void> {
    const plotly = await this.plotly;
    const { element, events } = this;
    if (!this.figure || !element.clientWidth) return;
    // Plotly writes into what it is given.
    const { data, layout } = structuredClone(this.figure);
    const size = { width: element.clientWidth, height: element.clientHeight };
    const config = { displayModeBar: false, edits: { shapePosition: this.draggable } };
    const plot = await plotly.react(element, data, { ...layout, ...size, template: template(element) }, config);
    if (this.listening) return;
    this.listening = true;
    plot.on("plotly_click", ({ points }) => points[0]?.customdata != null && events.click(points[0].customdata));
    plot.on("plotly_relayout", (changes) => {
      if (Object.keys(changes).some((key) => key.startsWith("shapes["))) events.drag(plot.layout.shapes!.map(({ x0, x1 }) => [x0, x1]));
    });
  }

  dispose(): void {
    this.observer.disconnect();
    this.figure = undefined;
    this.element.remove();
    this.plotly.then((plotly) => plotly.purge(this.element));
  }
}

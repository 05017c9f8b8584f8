/** Upright lines over a chart that move along its x axis. Plotly's own shapes would also tilt and slide up. */

import { clamp, html } from "./dom";

const KEY_STEPS = 50;

export function grips(chart: HTMLElement, places: number[], [low, high]: [number, number], moved: (places: number[]) => void): void {
  const known = [...chart.querySelectorAll<HTMLElement>(".qw-handle")];
  const area = chart.querySelector<SVGRectElement>(".nsewdrag")?.getBBox();
  for (const spare of known.slice(places.length)) spare.remove();
  if (!area) return;
  places.forEach((place, index) => {
    const label = index ? "Upper end of the range" : "Lower end of the range";
    const grip = known[index] ?? chart.appendChild(html("div", { class: "qw-handle", role: "slider", tabindex: 0, "aria-label": label }));
    let now = place;
    const put = (value: number) => {
      now = clamp(value, low, high);
      grip.ariaValueNow = now.toPrecision(4);
      grip.style.cssText = `left:${area.x + ((now - low) / (high - low)) * area.width}px;top:${area.y}px;height:${area.height}px`;
    };
    // Back to where it was: if the kernel takes the new place, it sends a new chart.
    const release = () => {
      if (now !== place) moved(places.map((other, at) => (at === index ? now : other)));
      put(place);
    };
    put(place);
    grip.onpointerdown = (down) => {
      down.preventDefault();
      grip.setPointerCapture(down.pointerId);
      grip.onpointermove = (event) => put(place + ((event.clientX - down.clientX) / area.width) * (high - low));
      grip.onlostpointercapture = () => ((grip.onpointermove = null), release());
    };
    grip.onkeydown = (event) => {
      const direction = { ArrowLeft: -1, ArrowRight: 1 }[event.key];
      if (direction) event.preventDefault(), put(now + (direction * (high - low)) / KEY_STEPS);
    };
    grip.onkeyup = release;
  });
}

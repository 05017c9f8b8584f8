/** The graph as an SVG or PNG file. */

import { html, svg } from "../dom";
import { grown, type Rect } from "./arrange";

const KEPT_STYLES = ["fill", "stroke", "stroke-width", "stroke-dasharray", "font-size", "font-weight", "text-anchor", "opacity"];
const LARGEST_CANVAS = { side: 32000, area: 1e8 };

/** Other programs know neither our style sheet nor `color-mix`, so each element gets plain attributes. */
function standalone(stage: HTMLElement, parts: SVGElement[], { x, y, w, h }: Rect): string {
  const { backgroundColor, fontFamily } = getComputedStyle(stage);
  const picture = svg("svg", { width: w, height: h, viewBox: `${x} ${y} ${w} ${h}`, "font-family": fontFamily });
  for (const part of parts) picture.append(part);
  const holder = stage.appendChild(html("div", { hidden: "" }, picture));
  const shapes = [...picture.querySelectorAll("rect, path, text")];
  const styles = shapes.map((shape) => getComputedStyle(shape)).map((all) => KEPT_STYLES.map((name) => all.getPropertyValue(name)));
  holder.remove();
  shapes.forEach((shape, index) => {
    shape.removeAttribute("style");
    KEPT_STYLES.forEach((name, at) => shape.setAttribute(name, plainColour(styles[index][at])));
  });
  picture.prepend(svg("rect", { x, y, width: w, height: h, fill: backgroundColor }));
  // XML has no way to write control characters, which a layer's name may hold.
  return new XMLSerializer().serializeToString(picture).replace(/[\0-\x08\x0b\x0c\x0e-\x1f]/g, " ");
}

function plainColour(value: string): string {
  const mixed = /^color\(srgb (\S+) (\S+) ([^\s)]+)/.exec(value);
  return mixed ? `rgb(${mixed.slice(1).map((share) => Math.round(255 * Number(share)))})` : value;
}

async function rasterise(picture: Blob, { w, h }: Rect): Promise<Blob> {
  const scale = Math.min(2, LARGEST_CANVAS.side / Math.max(w, h), Math.sqrt(LARGEST_CANVAS.area / (w * h)));
  const image = html("img", { src: URL.createObjectURL(picture) });
  await image.decode();
  const canvas = new OffscreenCanvas(Math.ceil(w * scale), Math.ceil(h * scale));
  canvas.getContext("2d")!.drawImage(image, 0, 0, canvas.width, canvas.height);
  URL.revokeObjectURL(image.src);
  return canvas.convertToBlob();
}

export async function save(stage: HTMLElement, parts: SVGElement[], bounds: Rect, name: string, format: "svg" | "png") {
  const area = grown(bounds, 70, 16);
  const picture = new Blob([standalone(stage, parts, area)], { type: "image/svg+xml" });
  const href = URL.createObjectURL(format === "svg" ? picture : await rasterise(picture, area));
  html("a", { href, download: `${name}.${format}` }).click();
  setTimeout(() => URL.revokeObjectURL(href), 10000);
}

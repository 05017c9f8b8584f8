/** The whole graph in small, with the part that shows. Each axis has its own scale, since graphs are long. */

import { clamp, html } from "../dom";
import type { Arrangement, Rect } from "./arrange";
import type { Look } from "./draw";

const SIDE = { shortest: 52, longest: 130 };

export class Minimap {
  private readonly canvas = html("canvas");
  private readonly frame = html("div");
  readonly element = html("div", { class: "qw-minimap", hidden: "" }, this.canvas, this.frame);
  private bounds: Rect = { x: 0, y: 0, w: 1, h: 1 };

  constructor(goTo: (place: Rect) => void) {
    const follow = (event: PointerEvent) => {
      if (!event.buttons) return;
      this.element.setPointerCapture(event.pointerId);
      const [area, { x, y, w, h }] = [this.canvas.getBoundingClientRect(), this.bounds];
      const [across, down] = [(event.clientX - area.x) / area.width, (event.clientY - area.y) / area.height];
      goTo({ x: x + clamp(across, 0, 1) * w, y: y + clamp(down, 0, 1) * h, w: 0, h: 0 });
    };
    this.element.onpointerdown = this.element.onpointermove = follow;
  }

  draw({ bounds, boxes }: Arrangement, look: Look): void {
    this.bounds = bounds;
    const side = (ratio: number) => Math.round(clamp(SIDE.longest * ratio, SIDE.shortest, SIDE.longest));
    const [width, height] = [side(bounds.w / bounds.h), side(bounds.h / bounds.w)];
    Object.assign(this.canvas, { width: 2 * width, height: 2 * height });
    this.element.style.cssText = `width:${width}px;height:${height}px`;
    const pen = this.canvas.getContext("2d")!;
    const ink = getComputedStyle(this.element).color;
    const [across, down] = [this.canvas.width / bounds.w, this.canvas.height / bounds.h];
    const chosen = [...boxes.values()].filter((box) => look.selected(box.member));
    [...boxes.values(), ...chosen].forEach(({ member, x, y, w, h }, index) => {
      pen.fillStyle = index < boxes.size ? look.colour(member) : ink;
      pen.fillRect((x - bounds.x) * across, (y - bounds.y) * down, Math.max(2, w * across), Math.max(2, h * down));
    });
  }

  show(window: Rect): void {
    const { x, y, w, h } = this.bounds;
    const [left, right] = [window.x, window.x + window.w].map((at) => clamp((at - x) / w, 0, 1));
    const [top, bottom] = [window.y, window.y + window.h].map((at) => clamp((at - y) / h, 0, 1));
    this.element.hidden = right - left > 0.99 && bottom - top > 0.99;
    this.frame.style.inset = [top, 1 - right, 1 - bottom, left].map((share) => `${share * 100}%`).join(" ");
  }
}

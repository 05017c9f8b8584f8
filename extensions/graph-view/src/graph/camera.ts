/** Which part of the graph shows. A point of the graph is at `point * zoom + offset` on the screen. */

import { clamp } from "../dom";
import type { Rect } from "./arrange";

export const READABLE = 0.6;
const MARGIN = 14;

export class Camera {
  x = 0;
  y = 0;
  zoom = 1;
  w = 0;
  h = 0;

  get window(): Rect {
    return { ...this.toGraph(0, 0), w: this.w / this.zoom, h: this.h / this.zoom };
  }

  get room(): { w: number; h: number } {
    return { w: this.w - 2 * MARGIN, h: this.h - 2 * MARGIN };
  }

  toGraph(x: number, y: number): { x: number; y: number } {
    return { x: (x - this.x) / this.zoom, y: (y - this.y) / this.zoom };
  }

  zoomAt(factor: number, x = this.w / 2, y = this.h / 2): void {
    const fixed = this.toGraph(x, y);
    this.zoom = clamp(this.zoom * factor, Math.min(this.zoom, 0.02), 3);
    [this.x, this.y] = [x - fixed.x * this.zoom, y - fixed.y * this.zoom];
  }

  centre({ x, y, w, h }: Rect): void {
    [this.x, this.y] = [this.w / 2 - (x + w / 2) * this.zoom, this.h / 2 - (y + h / 2) * this.zoom];
  }

  /** Show all of `area`, unless that takes a zoom below `least`: then show its top, around `first`. */
  fit(area: Rect, least = 0, first = area): void {
    const whole = Math.min(1.1, this.room.w / area.w, this.room.h / area.h);
    this.zoom = whole >= least ? whole : clamp(this.room.w / area.w, 0.75, 0.9);
    this.centre(area.w * this.zoom > this.w ? first : area);
    if (whole < least) this.y = MARGIN - first.y * this.zoom + 8;
  }

  /** Move no more than it takes to show `area`. */
  include(area: Rect): void {
    const shift = (start: number, size: number, room: number) => Math.max(40 - start, Math.min(0, room - 40 - start - size));
    this.x += shift(area.x * this.zoom + this.x, area.w * this.zoom, this.w);
    this.y += shift(area.y * this.zoom + this.y, area.h * this.zoom, this.h);
  }

  /** Never lose the graph off the side. */
  keep(bounds: Rect): void {
    this.x = clamp(this.x, 60 - (bounds.x + bounds.w) * this.zoom, this.w - 60 - bounds.x * this.zoom);
    this.y = clamp(this.y, 60 - (bounds.y + bounds.h) * this.zoom, this.h - 60 - bounds.y * this.zoom);
  }
}

/** Measuring labels. The fonts are those of the style sheets. */

const FAMILY = '-apple-system, BlinkMacSystemFont, "Segoe UI", Roboto, "Liberation Sans", sans-serif';
const FONTS = { name: `600 12px ${FAMILY}`, detail: `11px ${FAMILY}`, badge: `600 9.5px ${FAMILY}` };
export type Font = keyof typeof FONTS;

const letters = { name: new Map<string, number>(), detail: new Map<string, number>(), badge: new Map<string, number>() };

/** Adding letters up ignores kerning, and is many times faster than measuring each of 10,000 names. */
export function textWidth(text: string, font: Font): number {
  let width = 0;
  for (const letter of text) {
    if (!letters[font].has(letter)) {
      const ruler = new OffscreenCanvas(1, 1).getContext("2d")!;
      ruler.font = FONTS[font];
      letters[font].set(letter, ruler.measureText(letter).width);
    }
    width += letters[font].get(letter)!;
  }
  return width;
}

/** Names differ most at their ends, so they lose their start; other text loses its end. */
export function fitted(text: string, font: Font, room: number): string {
  if (textWidth(text, font) <= room + 1) return text;
  const kept = font === "name" ? [...text].slice(-80) : [...text].slice(0, 80);
  while (kept.length && textWidth(`${kept.join("")}…`, font) > room) font === "name" ? kept.shift() : kept.pop();
  return font === "name" ? `…${kept.join("")}` : `${kept.join("")}…`;
}

/** The search box: by name or op. Enter goes to a match, and Shift+Enter selects them all. */

import { html } from "../dom";
import type { Member, Tree } from "./scene";

const LISTED = 8;

export class Search {
  readonly input = html("input", { type: "search", placeholder: "Search layers  /", "aria-label": "Search layers", spellcheck: "false" });
  private readonly list = html("div", { class: "qw-matches", role: "listbox" });
  readonly element = html("div", { class: "qw-search" }, this.input, this.list);
  private matches: Member[] = [];
  private active = 0;

  constructor(
    private readonly tree: Tree,
    private readonly pick: (members: Member[]) => void,
  ) {
    this.input.oninput = this.input.onfocus = () => this.find();
    this.input.onblur = () => this.list.replaceChildren();
    this.input.onkeydown = (event) => {
      const count = Math.min(this.matches.length, LISTED) || 1;
      const keys: Record<string, () => void> = {
        ArrowDown: () => this.show((this.active + 1) % count),
        ArrowUp: () => this.show((this.active + count - 1) % count),
        Enter: () => pick(event.shiftKey ? this.matches : this.matches.slice(this.active, this.active + 1)),
        Escape: () => pick([]),
      };
      if (!keys[event.key]) return;
      event.preventDefault();
      event.stopPropagation();
      keys[event.key]();
    };
  }

  private find(): void {
    const query = this.input.value.trim().toLowerCase();
    const { tree } = this;
    const members = query ? [...tree.byName.values(), ...tree.scene.groups.map((_, index) => ~index).slice(1)] : [];
    const ranks: Member[][] = [[], [], [], []];
    for (const member of members) {
      const name = tree.item(member).name.toLowerCase();
      const op = member >= 0 && tree.item(member).title.toLowerCase().includes(query);
      ranks[[name === query, name.startsWith(query), name.includes(query), op].indexOf(true)]?.push(member);
    }
    this.matches = ranks.flat();
    this.show(0);
  }

  private show(active: number): void {
    this.active = active;
    const entry = (members: Member[], label: string, detail: string, chosen = false) => {
      const row = html("div", { role: "option", "aria-selected": String(chosen) }, html("span", {}, label), html("small", {}, detail));
      row.onpointerdown = (event) => (event.preventDefault(), this.pick(members));
      return row;
    };
    const { matches, tree } = this;
    const rows = matches.slice(0, LISTED).map((m, at) => entry([m], tree.item(m).name, m < 0 ? "scope" : tree.item(m).title, at === active));
    if (matches.length > 1) rows.push(entry(matches, `Select all ${matches.length.toLocaleString("en")}`, "Shift+Enter"));
    if (!matches.length && this.input.value.trim()) rows.push(entry([], "No layer matches", ""));
    this.list.replaceChildren(...rows);
  }
}

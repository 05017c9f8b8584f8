/** Light or dark: the notebook's theme if there is one, and else the system's. */

const SYSTEM = "(prefers-color-scheme: dark)";

function isDark(): boolean {
  const { jpThemeLight, vscodeThemeKind } = document.body.dataset;
  if (jpThemeLight) return jpThemeLight === "false";
  return vscodeThemeKind ? !vscodeThemeKind.includes("light") : matchMedia(SYSTEM).matches;
}

/** Keeps `data-theme` on `root` right, until the returned function is called. */
export function followTheme(root: HTMLElement): () => void {
  const apply = () => (root.dataset.theme = isDark() ? "dark" : "light");
  const [observer, system] = [new MutationObserver(apply), matchMedia(SYSTEM)];
  observer.observe(document.body, { attributeFilter: ["data-jp-theme-light", "data-vscode-theme-kind"] });
  system.addEventListener("change", apply);
  apply();
  return () => (observer.disconnect(), system.removeEventListener("change", apply));
}

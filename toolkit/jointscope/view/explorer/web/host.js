// How the explorer shares the keyboard and the theme with the notebook or browser around it.

// With the modifiers themselves, because JupyterLab cancels an undo that follows any key it has seen.
const EDITING = /^([acvxyz]|Arrow.*|Backspace|Delete|Home|End|Control|Meta|Shift)$/i;

// Whether a key is a shortcut of the notebook or the browser, such as Ctrl+S, Shift+Enter or Alt+Left.
export const isHostKey = ({ key, ctrlKey, metaKey, shiftKey, altKey }) =>
  ctrlKey || metaKey || (key === "Enter" && (shiftKey || altKey)) || (key.startsWith("Arrow") && altKey);

// A key handler that runs `actions[event.key]`, and leaves the host its shortcuts.
export const keyHandler = (actions) => (event) => {
  if (isHostKey(event) || !actions[event.key]) return;
  event.preventDefault();
  actions[event.key](event);
};

// Keeps all other keys from the notebook, which would take "x" to cut the cell and Ctrl+Z to undo in it.
export function guardKeys(host, signal) {
  const isOurs = (event) => !isHostKey(event) || (event.composedPath()[0].type === "search" && EDITING.test(event.key));
  host.addEventListener("keydown", (event) => isOurs(event) && event.stopPropagation());
  // JupyterLab 4.0 reads a key on its way down, so only a listener on the window comes before it.
  addEventListener("keydown", (event) => event.target === host && host.toggleAttribute("data-lm-suppress-shortcuts", isOurs(event)), { capture: true, signal });
}

// Calls `apply(isDark)` now, and whenever JupyterLab, VS Code or else the system changes its theme.
export function followTheme(apply, signal) {
  const system = matchMedia("(prefers-color-scheme: dark)");
  let wasDark;
  const look = () => {
    const { jpThemeLight, vscodeThemeKind } = document.body.dataset;
    const isDark = jpThemeLight ? jpThemeLight === "false" : vscodeThemeKind ? !vscodeThemeKind.includes("light") : system.matches;
    if (isDark !== wasDark) apply((wasDark = isDark));
  };
  const watcher = new MutationObserver(look);
  watcher.observe(document.body, { attributes: true });
  signal.addEventListener("abort", () => watcher.disconnect());
  system.addEventListener("change", look, { signal });
  look();
}

// Imports ES modules that no server holds. `sources` maps each specifier, such as "./dom.js", to its text.
// Each module gets a blob: URL after those that it imports, so imports take one line each and form no cycle.
export async function importFromText(sources, entry) {
  const urls = {};
  const resolved = (text) => text.replace(/(?<=^import .* from ")[^"]+/gm, urlOf);
  const urlOf = (specifier) =>
    (urls[specifier] ??= URL.createObjectURL(new Blob([resolved(sources[specifier])], { type: "text/javascript" })));
  return import(urlOf(entry)).finally(() => Object.values(urls).forEach((url) => URL.revokeObjectURL(url)));
}

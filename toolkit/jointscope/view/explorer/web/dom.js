// DOM helpers and small controls. Strings always become text nodes, so a user's text is never parsed as HTML.

const SVG = "http://www.w3.org/2000/svg";
const FIRST_ROWS = 200;

export function fill(element, attributes, children = []) {
  for (const [name, value] of Object.entries(attributes)) {
    if (name.startsWith("on") && value) element.addEventListener(name.slice(2), value);
    else if (value !== false && value != null) element.setAttribute(name, value);
  }
  for (const child of children.flat(Infinity)) if (child) element.append(child);
  return element;
}

// h makes an HTML element, and s an SVG element. Falsy children are skipped.
export const h = (tag, attributes = {}, ...children) => fill(document.createElement(tag), attributes, children);
export const s = (tag, attributes = {}, ...children) => fill(document.createElementNS(SVG, tag), attributes, children);

export function refill(element, ...children) {
  element.replaceChildren();
  return fill(element, {}, children);
}

export const button = (text, onclick, attributes = {}) => h("button", { type: "button", onclick, ...attributes }, text);
export const link = (text, onclick) => button(text, onclick, { class: "link" });
export const hint = (...text) => h("p", { class: "hint" }, text);
export const count = (number, noun) => `${number.toLocaleString("en")} ${noun}${number === 1 ? "" : "s"}`;
export const shorten = (text, longest) => (text.length > longest ? `…${text.slice(1 - longest)}` : text);
export const svgText = (text, x, y, anchor = "start", style = "fact") => s("text", { class: style, x, y, "text-anchor": anchor }, text);
// Python sends white for "no colour", which the dark theme must not draw as white.
export const NO_COLOUR = "#FFFFFF";
export const paint = (colour) => (colour === NO_COLOUR ? "var(--surface)" : colour);
export const swatch = ([text, colour]) =>
  h("span", { class: "swatch" }, h("i", { style: `background:${paint(colour)}` }), text);

export function byteSize(bytes) {
  const power = Math.min(3, Math.floor(Math.log2(bytes || 1) / 10));
  return `${(bytes / 1024 ** power).toFixed([0, 1, 1, 2][power])} ${["B", "KiB", "MiB", "GiB"][power]}`;
}

export const duration = (seconds) =>
  seconds < 999.5e-6 ? `${(seconds * 1e6).toFixed(seconds < 1e-5 ? 1 : 0)} µs` : seconds < 1 ? `${(seconds * 1e3).toFixed(1)} ms` : `${seconds.toFixed(1)} s`;

// A side panel's list of names and values, without those that have no value.
export const facts = (rows) =>
  h("dl", {}, rows.filter(([, value]) => value).map(([name, value]) => h("div", { "data-row": name }, h("dt", {}, name), h("dd", {}, value))));
export const keyList = (keys) => h("dl", { class: "keys" }, keys.map(([key, text]) => h("div", {}, h("dt", {}, key), h("dd", {}, text))));
export const sourceLines = (source) => [h("span", { title: source.file }, `${source.place}${source.in && ` in ${source.in}`}`), source.text && h("pre", {}, source.text)];

const ruler = /** @type {OffscreenCanvasRenderingContext2D} */ (new OffscreenCanvas(1, 1).getContext("2d"));
export function textWidth(text, size, weight = 400) {
  ruler.font = `${weight} ${size}px system-ui, sans-serif`;
  return ruler.measureText(text).width;
}

export function chooser(label, values, chosen, onchange, textOf = (value) => `${value}`) {
  const options = values.map((value) => h("option", { selected: value === chosen }, textOf(value)));
  const choose = (event) => onchange(values[event.target.selectedIndex]);
  return h("label", {}, label, h("select", { "aria-label": label, onchange: choose }, options));
}

export function switcher(label, names, chosen, onchange) {
  const choose = (at) => {
    buttons.forEach((each, other) => each.setAttribute("aria-pressed", other === at));
    onchange(names[at]);
  };
  const buttons = names.map((name, at) => button(name, () => choose(at), { "aria-pressed": `${name === chosen}` }));
  return h("span", { class: "switcher", role: "group", "aria-label": label }, buttons);
}

// Compares rows by one column: the largest number first, and then cells without a number, by their text.
export const byColumn = (at) => (a, b) =>
  (b.numbers[at] ?? -1) - (a.numbers[at] ?? -1) || a.cells[at].localeCompare(b.cells[at], "en", { numeric: true });

// Each row has `cells` to show and `numbers` to sort by. `clickOf(row)` returns its click handler, if it has one.
export function table(header, rows, clickOf) {
  const body = h("tbody");
  const columns = [...header.keys()].filter((column) => !rows.length || rows.some((row) => row.cells[column]));
  // In a wide table, the sentence at the end of a row gets a line of its own.
  const below = columns.length > 5 && header[columns.at(-1)].startsWith("why") ? columns.pop() : null;
  const drawRow = (row) => {
    const onclick = clickOf?.(row);
    const cell = (text, first) => h("td", { class: text.length < 32 && "short" }, first && onclick ? link(text) : text);
    const line = (kind, cells) => h("tr", { onclick, class: `${kind}${onclick ? " jumps" : ""}` }, cells);
    const cells = columns.map((column) => cell(row.cells[column], !column));
    return below ? [line("joined", cells), line("hint", h("td", { colspan: 9 }, row.cells[below]))] : line("", cells);
  };
  const draw = (limit) => {
    const more = link(`Show all ${count(rows.length, "row")}`, () => draw(Infinity));
    refill(body, rows.slice(0, limit).map(drawRow), rows.length > limit && h("tr", {}, h("td", { colspan: 9 }, more)));
  };
  const sort = (column) => {
    const sorted = rows.toSorted(byColumn(column));
    rows = sorted.every((row, at) => row === rows[at]) ? sorted.reverse() : sorted;
    draw(FIRST_ROWS);
  };
  draw(FIRST_ROWS);
  const headings = columns.map((column) => h("th", {}, button(header[column], () => sort(column), { title: "Sort" })));
  return h("div", { class: "scrolls" }, h("table", {}, h("thead", {}, h("tr", {}, headings)), body));
}

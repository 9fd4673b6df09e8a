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

// Replaces the children. If one had the focus, that goes to the new control at its place, or else to the element.
export function refill(element, ...children) {
  const controls = () => [...element.querySelectorAll("button, select, input, [tabindex]")];
  const at = element.matches(":focus-within") ? controls().indexOf(element.getRootNode().activeElement) : -1;
  element.replaceChildren();
  fill(element, {}, children);
  if (at >= 0) (controls()[at] ?? fill(element, { tabindex: -1 })).focus({ preventScroll: true });
  return element;
}

// Fills `list` with the first items, and a link that shows the rest.
export function firstFew(list, items, limit, draw) {
  const more = items.length > limit && link(`${items.length - limit} more`, () => refill(list, items.map(draw)));
  return fill(list, {}, [items.slice(0, limit).map(draw), more]);
}

export const oneOf = (values, wanted, otherwise = values[0]) => (values.includes(wanted) ? wanted : otherwise);

export const button = (text, onclick, attributes = {}) => h("button", { type: "button", onclick, ...attributes }, text);
export const iconButton = (icon, title, onclick) => button(icon, onclick, { title, "aria-label": title });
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

// A path or a name may wrap after its dots and underscores, so that no column is pushed out of view.
const breakable = (text) => text.split(/(?<=\w[._/])(?=[a-z]{3})/i).flatMap((piece, at) => (at ? [h("wbr"), piece] : piece));

// Each row has `cells` to show and `numbers` to sort by. `clickOf(row)` returns its click handler, if it has one.
// `view` holds the order and the length that the user chose. Pass the same object again to keep those.
/** @type {(header: any, rows: any[], clickOf?: any, view?: any) => HTMLElement} */
export function table(header, rows, clickOf, view = {}) {
  const body = h("tbody");
  const columns = [...header.keys()].filter((column) => !rows.length || rows.some((row) => row.cells[column]));
  // In a wide table, the sentence at the end of a row gets a line of its own.
  const below = columns.length > 5 && header[columns.at(-1)].startsWith("why") ? columns.pop() : null;
  const drawRow = (row) => {
    const onclick = clickOf?.(row);
    const cell = (text, first) => {
      const content = text.length < 16 ? text : breakable(text);
      return h("td", { class: text.length < 16 ? "short" : /[^\s._/]{28}/.test(text) && "long" }, first && onclick ? link(content) : content);
    };
    const line = (kind, cells) => h("tr", { onclick, class: `${kind}${onclick ? " jumps" : ""}` }, cells);
    const cells = columns.map((column) => cell(row.cells[column], !column));
    return below ? [line("joined", cells), line("hint", h("td", { colspan: 9 }, row.cells[below]))] : line("", cells);
  };
  const ordered = ({ column, isReversed }) => {
    const sorted = column == null ? rows : rows.toSorted(byColumn(column));
    return isReversed ? sorted.toReversed() : sorted;
  };
  const draw = (change) => {
    const { limit = FIRST_ROWS } = Object.assign(view, change);
    const more = link(`Show all ${count(rows.length, "row")}`, () => draw({ limit: Infinity }));
    refill(body, ordered(view).slice(0, limit).map(drawRow), rows.length > limit && h("tr", {}, h("td", { colspan: 9 }, more)));
  };
  const sort = (column) => {
    const shown = ordered(view);
    draw({ column, isReversed: ordered({ column, isReversed: false }).every((row, at) => row === shown[at]) });
  };
  draw({});
  const headings = columns.map((column) => h("th", {}, button(header[column], () => sort(column), { title: "Sort" })));
  return h("div", { class: "scrolls" }, h("table", {}, h("thead", {}, h("tr", {}, headings)), body));
}

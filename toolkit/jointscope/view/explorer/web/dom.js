// Builds elements. Strings always become text nodes, so a user's text stays text.

const SVG = "http://www.w3.org/2000/svg";
const FONT = "system-ui, sans-serif";
const FIRST_ROWS = 200;

function fill(element, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) {
    if (name.startsWith("on") && value) element.addEventListener(name.slice(2), value);
    else if (value !== false && value != null) element.setAttribute(name, value);
  }
  for (const child of children.flat(Infinity)) if (child) element.append(child);
  return element;
}

const h = (tag, attributes = {}, ...children) => fill(document.createElement(tag), attributes, children);
const s = (tag, attributes = {}, ...children) => fill(document.createElementNS(SVG, tag), attributes, children);

function refill(element, ...children) {
  element.replaceChildren();
  return fill(element, {}, children);
}

const button = (text, onclick, attributes = {}) => h("button", { type: "button", onclick, ...attributes }, text);
const link = (text, onclick) => button(text, onclick, { class: "link" });
const hint = (...text) => h("p", { class: "hint" }, text);
const count = (number, noun) => `${number.toLocaleString("en")} ${noun}${number === 1 ? "" : "s"}`;
const shorten = (text, longest) => (text.length > longest ? `…${text.slice(1 - longest)}` : text);
// White stands for "nothing special", which in the dark theme is not white.
const paint = (colour) => (colour === "#FFFFFF" ? "var(--surface)" : colour);
const swatch = (text, colour) =>
  h("span", { class: "swatch" }, h("i", { style: `background:${paint(colour)}` }), text);

function byteSize(bytes) {
  const power = Math.min(3, Math.floor(Math.log2(bytes || 1) / 10));
  return `${(bytes / 1024 ** power).toFixed([0, 1, 1, 2][power])} ${["B", "KiB", "MiB", "GiB"][power]}`;
}

const ruler = new OffscreenCanvas(1, 1).getContext("2d");
function textWidth(text, size, weight = 400) {
  ruler.font = `${weight} ${size}px ${FONT}`;
  return ruler.measureText(text).width;
}

// `options` are pairs of a value and its text.
function chooser(label, options, chosen, onchange) {
  const select = h(
    "select",
    { "aria-label": label, onchange: () => onchange(options[select.selectedIndex][0]) },
    options.map(([value, text]) => h("option", { selected: value === chosen }, text)),
  );
  return h("label", {}, label, select);
}

function switcher(label, names, chosen, onchange) {
  const choose = (at) => {
    buttons.forEach((each, other) => each.setAttribute("aria-pressed", other === at));
    onchange(names[at]);
  };
  const buttons = names.map((name, at) => button(name, () => choose(at), { "aria-pressed": `${name === chosen}` }));
  return h("span", { class: "switcher", role: "group", "aria-label": label }, buttons);
}

function sortKey(cell) {
  const [, number, unit] = cell.match(/^([\d,.]+) ?(KiB|MiB|GiB)?/) ?? [];
  return number ? parseFloat(number.replaceAll(",", "")) * 1024 ** (["KiB", "MiB", "GiB"].indexOf(unit) + 1) : -1;
}

// `jump(row)` gives what a click on that row does, if anything. A click on a heading sorts.
function table(header, rows, jump = () => null) {
  const body = h("tbody");
  const columns = [...header.keys()].filter((column) => !rows.length || rows.some((row) => row[column]));
  // In a wide table, the sentence at the end of a row gets a line of its own.
  const below = columns.length > 5 && header[columns.at(-1)].startsWith("why") ? columns.pop() : null;
  let order = [...rows.keys()];
  const draw = (limit) => {
    const row = (at) => {
      const onclick = jump(at);
      const cell = (text, first) => h("td", { class: text.length < 32 && "short" }, first && onclick ? link(text) : text);
      const line = (kind, cells) => h("tr", { onclick, class: `${kind}${onclick ? " jumps" : ""}` }, cells);
      const cells = columns.map((column) => cell(rows[at][column], !column));
      return below ? [line("joined", cells), line("hint", h("td", { colspan: 9 }, rows[at][below]))] : line("", cells);
    };
    const more = link(`Show all ${count(rows.length, "row")}`, () => draw(Infinity));
    refill(body, order.slice(0, limit).map(row), rows.length > limit && h("tr", {}, h("td", { colspan: 9 }, more)));
  };
  const sort = (column) => {
    const compare = (a, b) => sortKey(b) - sortKey(a) || a.localeCompare(b, "en", { numeric: true });
    const sorted = order.toSorted((a, b) => compare(rows[a][column], rows[b][column]));
    order = sorted.every((at, place) => at === order[place]) ? sorted.reverse() : sorted;
    draw(FIRST_ROWS);
  };
  draw(FIRST_ROWS);
  const headings = columns.map((column) => h("th", {}, button(header[column], () => sort(column), { title: "Sort" })));
  return h("div", { class: "scrolls" }, h("table", {}, h("thead", {}, h("tr", {}, headings)), body));
}

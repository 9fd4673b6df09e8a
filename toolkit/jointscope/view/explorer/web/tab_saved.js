// The tab of tensors that are saved for backward, or recomputed in it.
import { byColumn, h, hint, oneOf, refill, switcher, table } from "./dom.js";

const GROUPINGS = ["tensor", "module", "line"];

export function savedTab(app) {
  const body = h("div");
  const grouping = () => oneOf(GROUPINGS, app.place.by);
  const draw = () => refill(body, app.region.saved ? savedTable(app, app.region.saved[grouping()]) : hint("There is no backward graph here, so nothing is saved."));
  const change = (what) => (app.note(what), draw());
  const tools = [
    app.regionChooser((region) => change({ region: region.index })),
    switcher("Group", GROUPINGS.map((by) => `by ${by}`), `by ${grouping()}`, (name) => change({ by: name.slice(3) })),
    h("input", { type: "search", placeholder: "Filter rows", "aria-label": "Filter", value: app.place.filter, oninput: ({ target }) => change({ filter: target.value }) }),
  ];
  return [h("div", { class: "tools" }, tools), draw()];
}

function savedTable(app, saved) {
  const { region, place } = app;
  const { title, header, rows } = saved;
  const words = (place.filter ?? "").toLowerCase().split(/\s+/);
  const kept = rows.filter((row) => words.every((word) => row.cells.join("\n").toLowerCase().includes(word)));
  // Saved tensors come before recomputed ones, and each kind is sorted by size.
  const [size, fate] = [header.indexOf("size"), header.indexOf("the graph")];
  if (size >= 0) kept.sort((a, b) => byColumn(fate)(b, a) || (b.numbers[size] ?? -1) - (a.numbers[size] ?? -1));
  const clickOf = ({ node }) => app.linkTo(region, "joint", node) ?? app.linkTo(region, "forward", node);
  return [h("p", {}, title, h("span", { class: "hint" }, " A row leads to its node, and a heading sorts.")), table(header, kept, clickOf, (saved.view ??= {}))];
}

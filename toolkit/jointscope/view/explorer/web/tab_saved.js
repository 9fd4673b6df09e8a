// The tab of tensors that are saved for backward, or recomputed in it.
import { byColumn, h, hint, refill, switcher, table } from "./dom.js";

export function savedTab(app) {
  const { region } = app;
  const regions = app.regionChooser(() => app.show("Saved tensors"));
  if (!region?.saved) return [regions, hint("There is no backward graph here, so nothing is saved.")];
  const body = h("div");
  const filter = h("input", { type: "search", placeholder: "Filter rows", "aria-label": "Filter", oninput: () => draw() });
  const draw = () => {
    const { title, header, rows } = region.saved[app.grouping];
    const words = filter.value.toLowerCase().split(/\s+/);
    const kept = rows.filter((row) => words.every((word) => row.cells.join("\n").toLowerCase().includes(word)));
    // Saved tensors come before recomputed ones, and each kind is sorted by size.
    const [size, fate] = [header.indexOf("size"), header.indexOf("the graph")];
    if (size >= 0) kept.sort((a, b) => byColumn(fate)(b, a) || (b.numbers[size] ?? -1) - (a.numbers[size] ?? -1));
    const clickOf = ({ node }) => app.linkTo(region, "joint", node) ?? app.linkTo(region, "forward", node);
    refill(body, h("p", {}, title, h("span", { class: "hint" }, " A row leads to its node, and a heading sorts.")), table(header, kept, clickOf));
  };
  draw();
  const names = Object.keys(region.saved).map((by) => `by ${by}`);
  const groupings = switcher("Group", names, `by ${app.grouping}`, (name) => ((app.grouping = name.slice(3)), draw()));
  return [h("div", { class: "tools" }, regions, groupings, filter), body];
}

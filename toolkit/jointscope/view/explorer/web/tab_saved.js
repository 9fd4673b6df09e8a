// The tab of what backward is handed, and what it computes again.

function savedTab(app) {
  const { region } = app;
  const regions = app.regionChooser(() => app.show("Saved tensors"));
  if (!region?.saved) return [regions, hint("There is no backward graph here, so nothing is saved.")];
  const body = h("div");
  const filter = h("input", { type: "search", placeholder: "Filter rows", "aria-label": "Filter", oninput: () => draw() });
  const draw = () => {
    const { title, header, rows, nodes } = region.saved[app.grouping];
    const words = filter.value.toLowerCase().split(/\s+/);
    const kept = [...rows.keys()].filter((at) => words.every((word) => rows[at].join("\n").toLowerCase().includes(word)));
    // What is saved comes first, and the largest of that.
    const [size, fate] = [header.indexOf("size"), header.indexOf("the graph")];
    if (size >= 0) kept.sort((a, b) => rows[b][fate].localeCompare(rows[a][fate]) || sortKey(rows[b][size]) - sortKey(rows[a][size]));
    const jump = (row) => app.jumpTo(region, "joint", nodes[kept[row]]) ?? app.jumpTo(region, "forward", nodes[kept[row]]);
    refill(body, h("p", {}, title, h("span", { class: "hint" }, " A row leads to its node, and a heading sorts.")), table(header, kept.map((at) => rows[at]), jump));
  };
  draw();
  const names = Object.keys(region.saved).map((by) => `by ${by}`);
  const groupings = switcher("Group", names, `by ${app.grouping}`, (name) => ((app.grouping = name.slice(3)), draw()));
  return [h("div", { class: "tools" }, regions, groupings, filter), body];
}

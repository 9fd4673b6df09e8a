// The Step tab: a profile's timeline, the details of what is selected in it, the module tree and the tables.
import { button, byteSize, chooser, count, duration, facts, h, hint, keyList, link, refill, sourceLines, swatch, table } from "./dom.js";
import { Timeline } from "./timeline.js";

const KEYS = [
  ["arrows", "move; with Shift, pan"],
  ["Enter", "go to the node"],
  ["+  −  0", "zoom, and fit"],
  ["p", "the peak"],
  ["Esc", "select nothing"],
];
const PHASES = ["forward", "backward", "recompute"];
const FIRST_NODES = 12;

// The row of the module tree that a span counts in.
const pathOf = (span) => (span.phase === "optimizer" ? "(optimizer)" : (span.module ?? (span.exposed == null ? "(no module)" : "(collectives)")));

export class StepTab {
  constructor(app) {
    const { step } = app.data;
    this.app = app;
    this.step = step;
    for (const lane of step.lanes) for (const bar of lane.bars) Object.assign(bar, { lane, source: step.sources[bar.source] });
    this.spans = step.lanes.flatMap((lane) => (lane.kind === "span" ? lane.bars : []));
    this.timeline = new Timeline(step, () => this.drawPanel(), (bar) => bar?.graph && app.jump(...bar.graph, bar.nodes?.[0]));
    this.panel = h("div", { class: "panel", "aria-live": "polite" });
    const zoom = (text, title, act) => button(text, act, { title, "aria-label": title });
    const zooms = [zoom("+", "Zoom in", () => this.timeline.zoom(2)), zoom("−", "Zoom out", () => this.timeline.zoom(0.5)), zoom("fit", "Fit all", () => this.timeline.move(0, step.end))];
    const phases = Object.entries(step.fills).filter(([phase]) => this.spans.some((span) => span.phase === phase));
    const legend = (title, entries) => entries.length > 0 && h("div", { class: "legend" }, title, entries.map(swatch));
    const views = [...(this.spans.length ? [{ title: "Module tree", tree: this.moduleTree() }] : []), ...step.tables];
    const below = h("div");
    const show = (view) => refill(below, view.tree ?? table(view.header, view.rows));
    if (views.length) show(views[0]);
    const main = h(
      "div",
      { class: "prose" },
      h("div", { class: "tools" }, h("b", {}, step.lead), h("span", { class: "switcher" }, zooms)),
      this.timeline.canvas,
      legend("Lanes:", phases),
      legend("Memory:", step.levels),
      h("p", {}, chooser("Table", views, views[0], show, (view) => view.title)),
      below,
    );
    this.element = h("div", { class: "graphs step" }, h("div", { class: "split" }, main, this.panel));
    this.drawPanel();
  }

  // Dims the spans that fail the test, and selects the longest of the rest.
  highlight(name, test) {
    const spans = this.spans.filter(test);
    this.highlighted = `${name}: ${count(spans.length, "span")}, ${duration(spans.reduce((sum, span) => sum + span.end - span.start, 0))} in all.`;
    this.timeline.matches = test;
    this.timeline.select(spans.reduce((best, span) => (span.end - span.start > best.end - best.start ? span : best)));
    this.timeline.canvas.focus();
  }

  moduleLink(path, text = path) {
    return link(text, () => this.highlight(path, (span) => `${pathOf(span)}.`.startsWith(`${path}.`)));
  }

  drawPanel() {
    const { selected, matches } = this.timeline;
    const clear = () => ((this.timeline.matches = null), this.timeline.select(selected), this.timeline.canvas.focus());
    refill(
      this.panel,
      matches && h("p", {}, `Highlighted is ${this.highlighted} `, link("Show all", clear)),
      selected ? this.details(selected) : [
        h("h3", {}, "One step"),
        h("p", {}, this.step.isEstimate ? "Nothing ran, so the axis counts allocations." : "Click a bar for its module, its line and its nodes. The idle lane says what Python was doing meanwhile. Idle time is scaled to add up to what it is without the profiler."),
        h("p", {}, "Click the memory for its parts at that moment. ▼ marks the peak."),
        hint("Drag to pan. Ctrl and the wheel zoom."),
        keyList(KEYS),
      ],
    );
  }

  details(bar) {
    const { lane, start, end, name, module, source, graph, nodes = [], rate = [] } = bar;
    const isGap = lane?.kind === "gap";
    const roles = this.timeline.memoryAt(start).filter(([, , bytes]) => bytes);
    const nodeLink = (node) => link(node, () => this.app.jump(...graph, node));
    const sameLine = () => this.highlight(source.place, (span) => span.source?.place === source.place);
    const moment = this.step.isEstimate ? `allocation ${Math.floor(start)}` : `${(start * 1e3).toFixed(3)} ms`;
    const rows = [
      ["Python was in", isGap && name],
      ["time", lane && `${isGap ? "about " : ""}${duration(end - start)}, from ${moment}`],
      ["not hidden by compute", bar.exposed != null && duration(bar.exposed)],
      ["size", bar.nbytes && byteSize(bar.nbytes)],
      ["phase", bar.phase && `${bar.phase}, ${bar.region ? `in region ${bar.region}` : "in eager code"}`],
      ["op", bar.op],
      ["rate", rate[0]],
      ["the device reaches", rate[1]],
      ["module", lane?.kind === "layer" ? this.moduleLink(name === "optimizer" ? "(optimizer)" : name, name) : module && this.moduleLink(pathOf(bar), module)],
      ["source", source && [sourceLines(source), !isGap && link("Highlight this line's spans", sameLine)]],
      ["nodes in the graph", graph && nodes.length > 0 && h("span", { class: "links" }, nodes.slice(0, FIRST_NODES).map(nodeLink), nodes.length > FIRST_NODES && `${nodes.length - FIRST_NODES} more`)],
      ["allocated", roles.length > 0 && [byteSize(roles.reduce((sum, [, , bytes]) => sum + bytes, 0)), roles.reverse().map(([role, colour, bytes]) => h("div", {}, swatch([`${role} ${byteSize(bytes)}`, colour])))]],
    ];
    return [h("h3", { class: "clamped", title: name }, isGap ? "Idle" : (name ?? `At ${moment}`)), facts(rows)];
  }

  // Each module's time with that of its children, largest first.
  moduleTree() {
    const branch = (path) => ({ path, total: 0, seconds: {}, children: new Map(), open: false });
    const root = branch("");
    for (const span of this.spans) {
      const chain = [root];
      for (const part of pathOf(span).split(".")) {
        const { path, children } = chain[chain.length - 1];
        if (!children.has(part)) children.set(part, branch(path ? `${path}.${part}` : part));
        chain.push(children.get(part));
      }
      for (const each of chain) (each.total += span.end - span.start), (each.seconds[span.phase] = (each.seconds[span.phase] ?? 0) + span.end - span.start);
    }
    const [body, phases] = [h("tbody"), PHASES.filter((phase) => root.seconds[phase])];
    const rowsOf = (parent, depth) => [...parent.children].sort(([, a], [, b]) => b.total - a.total).flatMap(([name, each]) => {
      const toggle = () => ((each.open = !each.open), draw(), each.toggle.focus());
      const isOpen = each.open !== each.total > root.total / 2; // what has most of the time starts open
      each.toggle = each.children.size > 0 && button(isOpen ? "▾" : "▸", toggle, { class: "link twisty", "aria-expanded": `${isOpen}`, "aria-label": `Children of ${each.path}` });
      const parts = Object.entries(this.step.fills).map(([phase, colour]) => h("i", { style: `background:${colour};width:${(160 * (each.seconds[phase] ?? 0)) / root.total}px` }));
      const label = [h("span", { style: `margin-left:${16 * depth}px` }, each.toggle || h("span", { class: "twisty" })), this.moduleLink(each.path, name)];
      const times = [...phases.map((phase) => each.seconds[phase]), each.total].map((seconds) => (seconds ? duration(seconds) : ""));
      const cells = [label, ...times, `${((100 * each.total) / root.total).toFixed(1)}%`, h("span", { class: "shares" }, parts)];
      return [h("tr", { "data-module": each.path }, cells.map((cell) => h("td", { class: "short" }, cell))), ...(isOpen ? rowsOf(each, depth + 1) : [])];
    });
    const draw = () => refill(body, rowsOf(root, 0));
    draw();
    const header = ["module", ...phases, "total", "share", ""].map((text) => h("th", {}, text));
    return h("div", { class: "scrolls" }, h("table", {}, h("thead", {}, h("tr", {}, header)), body));
  }
}

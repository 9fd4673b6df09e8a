// The Step tab: a profile's timeline, the details of what is selected in it, the module tree and the tables.
import { button, byteSize, chooser, count, duration, facts, firstFew, h, hint, iconButton, keyList, link, refill, sourceLines, swatch, table } from "./dom.js";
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
const NO_HIGHLIGHT = { module: null, source: null };

// The row of the module tree that a span counts in.
const pathOf = (span) => (span.phase === "optimizer" ? "(optimizer)" : (span.module ?? (span.exposed == null ? "(no module)" : "(collectives)")));
// The test for the spans of a module, or else of a source line. Null if there is neither.
const testOf = ({ module, source }) => (module ? (span) => `${pathOf(span)}.`.startsWith(`${module}.`) : source ? (span) => span.source?.place === source : null);

export class StepTab {
  constructor(app) {
    const { step } = app.data;
    this.app = app;
    this.step = step;
    for (const lane of step.lanes) for (const bar of lane.bars) Object.assign(bar, { lane, source: step.sources[bar.source] });
    this.spans = step.lanes.flatMap((lane) => (lane.kind === "span" ? lane.bars : []));
    this.bars = step.lanes.flatMap((lane) => lane.bars);
    this.timeline = new Timeline(step, {
      onMove: () => app.note({ view: this.timeline.length < step.end ? [this.timeline.start, this.timeline.length].map((time) => +time.toPrecision(7)) : null }),
      onSelect: (bar) => (app.note({ ...this.placeOf(bar), ...(!this.timeline.matches && NO_HIGHLIGHT) }), this.drawPanel()),
      onOpen: (bar) => bar?.graph && app.jump(...bar.graph, bar.nodes?.[0]),
    });
    this.panel = h("div", { class: "panel", "aria-live": "polite" });
    const zooms = [iconButton("+", "Zoom in", () => this.timeline.zoom(2)), iconButton("−", "Zoom out", () => this.timeline.zoom(0.5)), iconButton("fit", "Fit all", () => this.timeline.move(0, step.end))];
    const phases = Object.entries(step.fills).filter(([phase]) => this.spans.some((span) => span.phase === phase));
    const legend = (title, entries) => entries.length > 0 && h("div", { class: "legend" }, title, entries.map(swatch));
    this.views = [...(this.spans.length ? [{ title: "Module tree", tree: this.moduleTree() }] : []), ...step.tables];
    this.below = h("div");
    const main = h(
      "div",
      { class: "prose" },
      h("div", { class: "tools" }, h("b", {}, step.lead), h("span", { class: "switcher" }, zooms)),
      this.timeline.canvas,
      legend("Lanes:", phases),
      legend("Memory:", step.levels),
      this.below,
    );
    this.element = h("div", { class: "graphs step" }, h("div", { class: "split" }, main, this.panel));
    this.drawTable();
  }

  // Makes the tab show the app's place.
  shown() {
    const { app, step, timeline } = this;
    const { place } = app;
    const [start, length] = (place.view ?? "").split(",").map(Number);
    if (this.view !== (this.views[+place.table] ?? this.views[0])) this.drawTable();
    timeline.matches = testOf(place);
    timeline.selected = this.bars[+place.bar] ?? (place.moment >= 0 ? { start: +place.moment } : null);
    if (start >= 0 && length >= 1e-6 && length < step.end) timeline.move(start, length);
    else timeline.move(0, step.end);
    this.drawPanel();
  }

  placeOf(bar) {
    return { bar: bar?.lane && this.bars.indexOf(bar), moment: bar?.lane ? null : bar?.start };
  }

  drawTable() {
    const { app, views } = this;
    const view = (this.view = views[+app.place.table] ?? views[0]);
    const choose = (each) => (app.note({ table: views.indexOf(each) }), this.drawTable());
    if (view) refill(this.below, h("p", {}, chooser("Table", views, view, choose, (each) => each.title)), view.tree ?? table(view.header, view.rows, null, (view.order ??= {})));
  }

  // Dims the spans outside a module or a source line, and selects the longest of the rest.
  highlight(what) {
    const [longest] = this.spans.filter(testOf(what)).sort((a, b) => b.end - b.start - (a.end - a.start));
    this.app.go({ ...NO_HIGHLIGHT, ...what });
    this.timeline.select(longest);
    this.timeline.canvas.focus();
  }

  moduleLink(path, text = path) {
    return link(text, () => this.highlight({ module: path }));
  }

  drawPanel() {
    const { selected, matches } = this.timeline;
    const { module, source } = this.app.place;
    const spans = matches ? this.spans.filter(matches) : [];
    const total = duration(spans.reduce((sum, span) => sum + span.end - span.start, 0));
    const clear = () => (this.app.go(NO_HIGHLIGHT), this.timeline.canvas.focus());
    refill(
      this.panel,
      matches && h("p", {}, `Highlighted is ${module ?? source}: ${count(spans.length, "span")}, ${total} in all. `, link("Show all", clear)),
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
    const sameLine = () => this.highlight({ source: source.place });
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
      ["nodes in the graph", graph && nodes.length > 0 && firstFew(h("span", { class: "links" }), nodes, FIRST_NODES, nodeLink)],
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

// The Graphs tab: a region's FX graph at each stage, its code, a search, and the side panel.
import { Canvas, MAX_NEIGHBOURS } from "./canvas.js";
import { details } from "./details.js";
import { button, chooser, count, h, hint, keyList, link, refill, s, swatch, switcher } from "./dom.js";
import { STAGES } from "./graph.js";

const STAGE_HINTS = {
  dynamo: "What Dynamo traced from your Python.",
  joint: "Forward and backward as the partitioner got them. No edge crosses: a tag says what backward reads.",
  forward: "What runs in forward, after the partition.",
  backward: "What runs in backward, with the ops that it computes again.",
};
const KEYS = [
  ["arrows", "move; with Shift, pan"],
  ["Enter", "open, close or select"],
  ["Backspace", "close the box around"],
  ["[  ]", "another copy of a repeat"],
  ["+  −  0", "zoom, and fit"],
  ["/", "search"],
  ["n", "neighbourhood"],
  ["Esc", "select nothing"],
];
const FIRST_HITS = 40;

export class GraphsTab {
  constructor(app) {
    this.app = app;
    /** @type {{ graph: any, colouring: string, hits: Set<any>, selected: any, centre: any, hops: number }} */
    this.state = { graph: null, colouring: "saved", hits: new Set(), selected: null, centre: null, hops: 2 };
    this.canvas = new Canvas(this.state, (node) => app.select(node));
    this.tools = h("div", { class: "tools" });
    this.legend = h("div", { class: "legend" });
    this.panel = h("div", { class: "panel" });
    this.listing = h("pre", { class: "listing", tabindex: 0, hidden: true });
    this.query = h("input", {
      type: "search",
      placeholder: "Search name, op, module, line",
      "aria-label": "Search",
      oninput: () => this.search(),
      onkeydown: (event) => event.key === "Enter" && this.nextHit(),
    });
    const body = h("div", { class: "split" }, h("div", { class: "main" }, this.canvas.element, this.listing, this.legend), this.panel);
    this.element = h("div", { class: "graphs", onkeydown: (event) => this.key(event) }, this.tools, body);
  }

  shown() {
    const region = this.app.region;
    if (this.state.graph?.region !== region) this.open(this.app.graph(region, region.fullest));
  }

  open(graph) {
    const hasStreams = graph.colourings.stream.legend.length > 1;
    const usual = hasStreams ? "stream" : graph.stage === "dynamo" ? "module" : "saved";
    this.state.colouring = [this.chosenColouring, "error"].find((each) => each in graph.colourings) ?? usual;
    Object.assign(this.state, { graph, selected: null, centre: null, hits: new Set(graph.search(this.query.value)) });
    this.setListing(null);
    this.redraw();
    this.canvas.fit();
  }

  select(node) {
    const leaves = this.state.centre && !this.canvas.boxOf(node);
    this.state.selected = node;
    this.setListing(null);
    if (leaves) this.isolate(node.parent ? node : null);
    if (node.parent) this.canvas.show(node);
    this.drawTools();
    this.drawPanel();
    this.canvas.svg.focus({ preventScroll: true });
  }

  // Shows only the neighbourhood of a node, or the whole graph if that is null.
  isolate(centre) {
    this.state.centre = centre;
    if (!centre && this.state.selected) this.state.graph.reveal(this.state.selected);
    this.redraw();
    if (centre) this.canvas.fit();
    else this.canvas.centreOn(this.canvas.boxOf(this.state.selected));
  }

  // `what` is "FX code", "Inductor code", or null for the graph.
  setListing(what, text, kernel) {
    this.listed = what;
    this.listing.hidden = !what;
    this.legend.hidden = this.canvas.element.hidden = Boolean(what);
    if (!what) return;
    // Inductor defines its own kernels in the code. A library's kernel is only called there.
    const found = kernel && [`\n${kernel} = `, `def ${kernel}(`, `${kernel}(`].find((each) => text.includes(each));
    if (!found) return refill(this.listing, text).scrollTo(0, 0);
    const at = text.indexOf(found) + found.startsWith("\n");
    const end = text.indexOf("\n", at);
    const mark = h("mark", {}, text.slice(at, end));
    refill(this.listing, text.slice(0, at), mark, text.slice(end)).scrollTo(0, mark.offsetTop - 60);
  }

  showCode(region, stage, kernel) {
    this.setListing("Inductor code", region.code[stage], kernel);
    this.drawTools();
    this.listing.focus({ preventScroll: true });
  }

  redraw() {
    this.canvas.draw();
    this.drawTools();
    this.drawPanel();
  }

  drawTools() {
    const { app, state } = this;
    const { region, stage, colourings } = state.graph;
    const inductorCode = region.code[stage] ?? [region.code.forward, region.code.backward].filter(Boolean).join("\n\n");
    const code = { "FX code": region.listings[stage], "Inductor code": inductorCode };
    const recolour = (colouring) => ((state.colouring = this.chosenColouring = colouring), this.redraw());
    const view = (name) => this.setListing(name === "graph" ? null : name, code[name]);
    refillKeepingFocus(
      this.tools,
      app.regionChooser(() => this.shown()),
      switcher("Stage", STAGES.filter((each) => region.graphs[each]), stage, (each) => this.open(app.graph(region, each))),
      chooser("Show", ["graph", ...Object.keys(code).filter((name) => code[name])], this.listed ?? "graph", view),
      chooser("Colour", Object.keys(colourings), state.colouring, recolour),
      this.query,
    );
    const has = (test) => state.graph.nodes.some(test);
    const stroke = (text, style) => h("span", { class: "swatch" }, s("svg", { width: 24, height: 8 }, s("path", { class: `edge plain ${style}`, d: "M0,4H24" })), text);
    refill(
      this.legend,
      colourings[state.colouring].legend.map(swatch),
      has((node) => node.waits.length) && stroke("event", "wait"),
      has((node) => node.races.length) && stroke("race: a wait is missing", "race"),
      state.centre && stage === "joint" && stroke("forward to backward", "crosses"),
    );
  }

  drawPanel() {
    const { selected, centre, hops, hits, graph } = this.state;
    const hit = (node) => h("li", {}, link(node.heading, () => this.app.select(node)), " ", h("span", { class: "hint" }, node.module ?? node.type));
    const setHops = (chosen) => ((this.state.hops = chosen), this.isolate(centre));
    const toggle = button("Neighbourhood only", () => this.isolate(centre ? null : selected), { "aria-pressed": `${Boolean(centre)}` });
    refillKeepingFocus(
      this.panel,
      (centre || selected?.parent) && h("div", { class: "tools" }, toggle, centre && chooser("Hops", [1, 2, 3, 4, 6], hops, setHops)),
      centre && this.canvas.level.boxes.filter((box) => box.part).length >= MAX_NEIGHBOURS && hint(`Only the nearest ${MAX_NEIGHBOURS} nodes are shown.`),
      selected && details(this.app, selected),
      this.query.value.trim() && [
        h("h3", {}, `${count(hits.size, "node")} found`),
        hits.size > 0 && hint(`${hits.size > FIRST_HITS ? `These are the first ${FIRST_HITS}. ` : ""}Enter in the search box goes to the next.`),
        h("ul", { class: "hits" }, [...hits].slice(0, FIRST_HITS).map(hit)),
      ],
      !selected && !this.query.value.trim() && [
        h("h3", {}, `The ${graph.stage} graph`),
        h("p", {}, STAGE_HINTS[graph.stage]),
        h("p", {}, "Click a ▸ box to open it, and a node to see its line and its links. A box's bar has the colours of its ops."),
        h("p", {}, "A round tag stands for something outside its box, and leads there."),
        hint("Drag to pan. Ctrl and the wheel zoom."),
        keyList(KEYS),
      ],
    );
    this.panel.scrollTop = 0;
  }

  search() {
    Object.assign(this.state, { hits: new Set(this.state.graph.search(this.query.value)), selected: null });
    this.canvas.draw();
    this.drawPanel();
  }

  nextHit() {
    const hits = [...this.state.hits];
    if (hits.length) this.app.select(hits[(hits.indexOf(this.state.selected) + 1) % hits.length]);
    this.query.focus();
  }

  key(event) {
    const { selected, centre } = this.state;
    if (event.ctrlKey || event.metaKey || event.target.matches("input, select")) return;
    if (event.key === "/") this.query.select();
    else if (event.key === "n" && (centre || selected?.parent)) this.isolate(centre ? null : selected);
    else if (event.key === "Escape") ((this.state.selected = null), centre ? this.isolate(null) : this.redraw());
    else return;
    event.preventDefault();
  }
}

// Replaces the children, and gives the focus to the new control at the place of the one that had it.
function refillKeepingFocus(container, ...children) {
  const controls = () => [...container.querySelectorAll("button, select, input")];
  const at = controls().indexOf(container.getRootNode().activeElement);
  refill(container, children);
  controls()[at]?.focus({ preventScroll: true });
}

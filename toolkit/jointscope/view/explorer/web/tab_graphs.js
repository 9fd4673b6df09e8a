// The tab of graphs: the stages of a region, a search, and the panel beside them.

const COLOURINGS = ["saved", "stream", "phase", "bytes", "module"];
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

class GraphsTab {
  constructor(app) {
    this.app = app;
    this.state = { graph: null, colouring: null, hits: new Set(), selected: null, centre: null, hops: 2 };
    this.canvas = new Canvas(this.state, (node) => app.select(node));
    [this.tools, this.legend, this.panel] = ["tools", "legend", "panel"].map((name) => h("div", { class: name }));
    this.listing = h("pre", { class: "listing", tabindex: 0, hidden: true });
    this.box = h("input", {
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
    if (!region) refill(this.element, hint("Nothing was compiled, so there is no graph. The summary says why."));
    else if (this.state.graph?.region !== region) this.open(this.app.graph(region, region.fullest));
  }

  open(graph) {
    const hasStreams = graph.colourings.stream.legend.length > 1;
    this.app.region = graph.region;
    this.state.colouring = this.chosenColouring ?? (hasStreams ? "stream" : graph.stage === "dynamo" ? "module" : "saved");
    Object.assign(this.state, { graph, selected: null, centre: null, hits: new Set(graph.search(this.box.value)) });
    this.setListing(null);
    this.redraw();
    this.canvas.fit();
  }

  select(node) {
    if (node.graph !== this.state.graph) this.open(node.graph);
    const leaves = this.state.centre && !this.canvas.boxOf(node);
    this.state.selected = node;
    this.setListing(null);
    if (leaves) this.focusOn(node.parent ? node : null);
    if (node.parent) this.canvas.show(node);
    this.drawTools();
    this.drawPanel();
    this.canvas.svg.focus({ preventScroll: true });
  }

  focusOn(centre) {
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
    // A kernel of Inductor's has a definition. One of a library's is only called.
    const at = kernel ? [`\n${kernel} = `, `def ${kernel}(`, `${kernel}(`].map((each) => text.indexOf(each) + each.startsWith("\n") * text.includes(each)).find((place) => place >= 0) : undefined;
    if (at === undefined) return refill(this.listing, text).scrollTo(0, 0);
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
    const inductors = region.code[stage] ?? [region.code.forward, region.code.backward].filter(Boolean).join("\n\n");
    const views = ["graph", region.listings[stage] && "FX code", inductors && "Inductor code"].filter(Boolean);
    const recolour = (colouring) => ((state.colouring = this.chosenColouring = colouring), this.redraw());
    const view = (name) => {
      if (name === "graph") this.setListing(null);
      else this.setListing(name, name === "FX code" ? region.listings[stage] : inductors);
    };
    keepingFocus(this.tools, () =>
      refill(
        this.tools,
        app.regionChooser(() => this.shown()),
        switcher("Stage", STAGES.filter((each) => region.graphs[each]), stage, (each) => this.open(app.graph(region, each))),
        chooser("Show", views.map((name) => [name, name]), this.listed ?? "graph", view),
        chooser("Colour", COLOURINGS.map((name) => [name, name]), state.colouring, recolour),
        this.box,
      ),
    );
    const has = (test) => state.graph.nodes.some(test);
    const stroke = (text, style) => h("span", { class: "swatch" }, s("svg", { width: 24, height: 8 }, s("path", { class: `edge plain ${style}`, d: "M0,4H24" })), text);
    refill(
      this.legend,
      colourings[state.colouring].legend.map(([text, colour]) => swatch(text, colour)),
      has((node) => node.waits.length) && stroke("event", "wait"),
      has((node) => node.races.length) && stroke("race: a wait is missing", "race"),
      state.centre && stage === "joint" && stroke("forward to backward", "crosses"),
    );
  }

  drawPanel() {
    const { selected, centre, hops, hits, graph } = this.state;
    const hit = (node) => h("li", {}, link(node.heading, () => this.app.select(node)), " ", h("span", { class: "hint" }, node.module ?? node.type));
    const setHops = (chosen) => ((this.state.hops = chosen), this.focusOn(centre));
    keepingFocus(this.panel, () =>
      refill(
        this.panel,
        (centre || selected?.parent) &&
          h(
            "div",
            { class: "tools" },
            button("Neighbourhood only", () => this.focusOn(centre ? null : selected), { "aria-pressed": `${Boolean(centre)}` }),
            centre && chooser("Hops", [1, 2, 3, 4, 6].map((each) => [each, `${each}`]), hops, setHops),
          ),
        centre && this.canvas.level.boxes.filter((box) => box.part).length >= NEIGHBOURS && hint(`Only the nearest ${NEIGHBOURS} nodes are shown.`),
        selected && details(this.app, selected),
        this.box.value.trim() && [
          h("h3", {}, `${count(hits.size, "node")} found`),
          hits.size > 0 && hint(`${hits.size > FIRST_HITS ? `These are the first ${FIRST_HITS}. ` : ""}Enter in the search box goes to the next.`),
          h("ul", { class: "hits" }, [...hits].slice(0, FIRST_HITS).map(hit)),
        ],
        !selected && !this.box.value.trim() && [
          h("h3", {}, `The ${graph.stage} graph`),
          h("p", {}, STAGE_HINTS[graph.stage]),
          h("p", {}, "Click a ▸ box to open it, and a node to see its line and its links. A box's bar has the colours of its ops."),
          h("p", {}, "A round tag stands for something outside its box, and leads there."),
          hint("Drag to pan. Ctrl and the wheel zoom."),
          h("dl", { class: "keys" }, KEYS.map(([key, text]) => h("div", {}, h("dt", {}, key), h("dd", {}, text)))),
        ],
      ),
    );
    this.panel.scrollTop = 0;
  }

  search() {
    Object.assign(this.state, { hits: new Set(this.state.graph.search(this.box.value)), selected: null });
    this.canvas.draw();
    this.drawPanel();
  }

  nextHit() {
    const hits = [...this.state.hits];
    if (hits.length) this.app.select(hits[(hits.indexOf(this.state.selected) + 1) % hits.length]);
    this.box.focus();
  }

  key(event) {
    const { selected, centre } = this.state;
    if (event.ctrlKey || event.metaKey || event.target.matches("input, select")) return;
    if (event.key === "/") this.box.select();
    else if (event.key === "n" && (centre || selected?.parent)) this.focusOn(centre ? null : selected);
    else if (event.key === "Escape") ((this.state.selected = null), centre ? this.focusOn(null) : this.redraw());
    else return;
    event.preventDefault();
  }
}

// The keyboard stays on the control at the same place.
function keepingFocus(container, rebuild) {
  const controls = () => [...container.querySelectorAll("button, select, input")];
  const at = controls().indexOf(container.getRootNode().activeElement);
  rebuild();
  controls()[at]?.focus({ preventScroll: true });
}

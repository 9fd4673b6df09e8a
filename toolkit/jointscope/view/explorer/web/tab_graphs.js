// The Graphs tab: a region's FX graph at each stage, its code, a search, and the side panel.
import { Canvas, MAX_NEIGHBOURS } from "./canvas.js";
import { counterpart, details } from "./details.js";
import { button, chooser, count, firstFew, h, hint, keyList, link, oneOf, refill, s, swatch, switcher } from "./dom.js";
import { STAGES } from "./graph.js";
import { isHostKey, keyHandler } from "./host.js";
import { codeOf, drawListing } from "./listing.js";
import { search } from "./search.js";

// `node` is of the stage `from`, if the stage has changed since it was selected. `around` is the neighbourhood's centre.
export const NO_NODE = { node: null, from: null, around: null };
// `code` is the stage of Inductor's code. `line` is marked in it, or else each launch of `kernel`.
export const NO_CODE = { show: null, code: null, line: null, kernel: null };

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
  ["Esc", "close the code, or select nothing"],
];
const FIRST_HITS = 40;
const HOPS = [1, 2, 3, 4, 6];

export class GraphsTab {
  constructor(app) {
    this.app = app;
    /** @type {{ graph: any, colouring: string, hits: Map<any, string>, selected: any, centre: any, hops: number }} */
    this.state = { graph: null, colouring: "saved", hits: new Map(), selected: null, centre: null, hops: 2 };
    /** @type {{ text: string, graphs: any[] }} */
    this.searched = { text: "", graphs: [] };
    this.canvas = new Canvas(this.state, (node) => this.select(node));
    this.choosers = h("div", { class: "contents" });
    this.legend = h("div", { class: "legend" });
    this.panel = h("div", { class: "panel" });
    this.listing = h("pre", { class: "listing", tabindex: 0, hidden: true });
    this.query = h("input", {
      type: "search",
      placeholder: "Search op, module, class, line",
      "aria-label": "Search",
      oninput: () => this.adjust({ search: this.query.value, node: null, from: null }),
      onkeydown: (event) => event.key === "Enter" && !isHostKey(event) && this.nextHit(),
    });
    const keys = keyHandler({
      "/": () => this.query.select(),
      n: () => this.toggleNeighbourhood(),
      Escape: () => (this.listing.hidden ? this.adjust(NO_NODE) : this.app.go(NO_CODE)),
    });
    const onkeydown = (event) => event.target === this.query || (event.target.matches("select") && event.key !== "Escape") || keys(event);
    const body = h("div", { class: "split" }, h("div", { class: "main" }, this.canvas.element, this.legend, this.listing), this.panel);
    this.element = h("div", { class: "graphs", onkeydown }, h("div", { class: "tools" }, this.choosers, this.query), body);
  }

  // Makes the tab show the app's place, and redraws the graph only if that has changed.
  shown() {
    const { app, canvas, state } = this;
    const { place, region } = app;
    const graph = app.graph(region, place.stage) ?? app.graph(region, region.fullest);
    const chosen = (app.graph(region, place.from) ?? graph).byName.get(place.node);
    const centre = graph.byName.get(place.around);
    const usual = graph.colourings.stream.legend.length > 1 ? "stream" : graph.stage === "dynamo" ? "module" : "saved";
    const before = { ...state };
    const differs = (...keys) => keys.some((key) => state[key] !== before[key]);
    Object.assign(state, {
      graph,
      selected: chosen && counterpart(app, chosen, graph),
      centre: centre?.parent && centre,
      hops: oneOf(HOPS, +place.hops, 2),
      colouring: [place.colour, "error", usual].find((each) => Object.hasOwn(graph.colourings, each)),
      hits: this.hitsOf(place.search ?? "", graph),
    });
    if (differs("graph", "centre", "hops")) canvas.open();
    else if (differs("colouring", "hits")) canvas.draw();
    if (state.selected?.parent && differs("graph", "centre", "hops", "selected")) canvas.show(state.selected);
    canvas.highlight();
    this.drawCode();
    this.drawTools();
    this.drawPanel();
  }

  // A change that is no jump.
  adjust(change) {
    this.app.note(change);
    this.shown();
  }

  select(node) {
    const { graph, centre, selected } = this.state;
    // The neighbourhood moves to a node that is outside it.
    const around = this.app.tab === "Graphs" && centre && node.graph === graph && node.parent ? (this.canvas.boxOf(node) ? centre : node).name : null;
    this.app.go({ tab: "Graphs", region: node.graph.region.index, stage: node.graph.stage, node: node.name, from: null, around, ...NO_CODE });
    if (node === selected && node.parent) this.canvas.show(node); // the user may have panned away from it
    this.canvas.svg.focus({ preventScroll: true });
  }

  turnToStage(stage) {
    const { app } = this;
    const { graph, centre } = this.state;
    const from = app.place.node && (app.place.from ?? graph.stage);
    const around = centre && counterpart(app, centre, app.graph(graph.region, stage))?.name;
    app.go({ stage, from: from === stage ? null : from, around, ...NO_CODE, show: app.place.show });
  }

  toggleNeighbourhood() {
    const { centre, selected } = this.state;
    this.app.go({ around: centre || !selected?.parent ? null : selected.name });
  }

  showCode(stage, marks) {
    this.app.go({ ...NO_CODE, show: "Inductor code", code: stage, ...marks });
    this.listing.focus({ preventScroll: true });
  }

  // Searches this graph, and then the same stage of each other region. The order holds while hits are visited.
  hitsOf(text, graph) {
    const { app, searched } = this;
    if (this.query.value !== text) this.query.value = text;
    if (text === searched.text && (!text || searched.graphs.includes(graph))) return this.state.hits;
    const others = text ? app.data.regions.filter((region) => region !== graph.region) : [];
    const graphs = [graph, ...others.map((region) => app.graph(region, graph.stage) ?? app.graph(region, region.fullest))];
    Object.assign(searched, { text, graphs });
    return search(graphs, text);
  }

  nextHit() {
    const hits = [...this.state.hits.keys()];
    if (hits.length) this.select(hits[(hits.indexOf(this.state.selected) + 1) % hits.length]);
    this.query.focus();
  }

  drawCode() {
    const { show, code, line, kernel } = this.app.place;
    const { graph } = this.state;
    const text = codeOf(graph, code).get(show);
    const hadFocus = this.listing.matches(":focus");
    this.listing.hidden = !text;
    if (text) drawListing(this.listing, text, line ? [+line] : (this.app.graph(graph.region, code)?.launches.get(kernel) ?? []));
    else if (hadFocus) this.canvas.svg.focus({ preventScroll: true });
  }

  drawTools() {
    const { app, state } = this;
    const { region, stage, colourings } = state.graph;
    const views = ["graph", ...codeOf(state.graph).keys()];
    refill(
      this.choosers,
      app.regionChooser((each) => app.go({ region: each.index })),
      switcher("Stage", STAGES.filter((each) => region.graphs[each]), stage, (each) => this.turnToStage(each)),
      chooser("Show", views, app.place.show, (show) => app.go({ ...NO_CODE, show: show === "graph" ? null : show })),
      chooser("Colour", Object.keys(colourings), state.colouring, (colour) => this.adjust({ colour })),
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
    const { selected, centre, hops, graph } = this.state;
    const { node, search: text = "" } = this.app.place;
    const toggle = button("Neighbourhood only", () => this.toggleNeighbourhood(), { "aria-pressed": `${Boolean(centre)}` });
    refill(
      this.panel,
      (centre || selected?.parent) && h("div", { class: "tools" }, toggle, centre && chooser("Hops", HOPS, hops, (each) => this.adjust({ hops: each }))),
      centre && this.canvas.level.boxes.filter((box) => box.part).length >= MAX_NEIGHBOURS && hint(`Only the nearest ${MAX_NEIGHBOURS} nodes are shown.`),
      selected ? details(this.app, selected) : node && hint(`The ${graph.stage} graph has no node for ${node}.`),
      text.trim() && this.hitList(),
      !selected && !text.trim() && [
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

  hitList() {
    const { hits, graph } = this.state;
    const regions = new Set([...hits.keys()].map((node) => node.graph.region));
    const isSpread = regions.size > +regions.has(graph.region);
    const hit = ([node, why]) =>
      h(
        "li",
        {},
        link(node.heading, () => this.select(node)),
        ` ${[node.module, isSpread && `in region ${node.graph.region.title}`].filter(Boolean).join(", ")}`,
        h("div", { class: "hint clamped" }, why),
      );
    return [
      h("h3", {}, `${count(hits.size, "node")} found`, isSpread && ` in ${count(regions.size, "region")}`),
      hits.size > 0 && hint("The best come first. Enter in the search box goes to the next."),
      firstFew(h("ul", { class: "hits" }), [...hits], FIRST_HITS, hit),
    ];
  }
}

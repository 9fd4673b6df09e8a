// The explorer's shell: its tabs, the jumps between them, and the two ways to start it.
import { button, chooser, fill, h, iconButton, oneOf, refill } from "./dom.js";
import { Graph, STAGES } from "./graph.js";
import { PageHistory, WidgetHistory } from "./history.js";
import { followTheme, guardKeys, keyHandler } from "./host.js";
import { cudagraphsTab } from "./tab_cudagraphs.js";
import { functionsTab } from "./tab_functions.js";
import { GraphsTab, NO_CODE, NO_NODE } from "./tab_graphs.js";
import { savedTab } from "./tab_saved.js";
import { StepTab } from "./tab_step.js";
import { streamsTab } from "./tab_streams.js";
import { summaryTab } from "./tab_summary.js";

// Each tab draws itself from `place` (see history.js), which may come from an address that anyone wrote.
class App {
  constructor(data, host, css, history) {
    this.data = data;
    this.history = history;
    this.largest = data.regions.reduce((best, region) => (region.size > best.size ? region : best), data.regions[0]);
    this.scrolled = {}; // by tab
    // Step and Graphs are objects, which outlive a change of tab and fill the panel.
    this.graphsTab = new GraphsTab(this);
    /** @type {StepTab | undefined} */
    this.stepTab = undefined; // built on first use
    // A tab with nothing to show is left out.
    const tabs = {
      Summary: summaryTab,
      Step: data.step && (() => (this.stepTab ??= new StepTab(this)).element),
      Graphs: this.largest && (() => this.graphsTab.element),
      Functions: data.functions.length && functionsTab,
      "Saved tensors": data.regions.some((region) => region.saved) && savedTab,
      Streams: data.regions.some((region) => region.lanes) && streamsTab,
      "CUDA graphs": data.tree.boxes.length + data.tree.events.length && cudagraphsTab,
    };
    this.tabs = Object.fromEntries(Object.entries(tabs).filter(([, draw]) => draw));
    const turnTo = (tab) => (tab.focus(), tab.click());
    const onkeydown = keyHandler({
      ArrowLeft: ({ target }) => turnTo(target.previousSibling ?? this.bar.lastChild),
      ArrowRight: ({ target }) => turnTo(target.nextSibling ?? this.bar.firstChild),
    });
    this.bar = h("div", { role: "tablist", onkeydown }, Object.keys(this.tabs).map((tab) => button(tab, () => this.go({ tab }), { role: "tab" })));
    this.body = h("div", { role: "tabpanel" });
    this.arrows = history.travel ? [iconButton("←", "Go back", () => history.travel(-1)), iconButton("→", "Go forward", () => history.travel(1))] : [];
    const theme = iconButton("◐", "Light or dark", () => this.setTheme(!this.root.classList.contains("dark")));
    const header = h("header", {}, this.arrows, this.bar, h("span", { class: "headline", title: data.headline }, data.headline), theme);
    this.root = h("div", { class: "explorer", "aria-busy": "true" }, header, this.body);
    host.attachShadow({ mode: "open" }).append(h("style", {}, css), this.root);
    this.listeners = new AbortController();
    guardKeys(host, this.listeners.signal);
    followTheme((isDark) => this.setTheme(isDark), this.listeners.signal);
    history.onTravel = () => this.draw();
    this.draw();
  }

  // Adds the other stages and the generated code, which Python sends later so that the explorer shows sooner.
  async receive(packed) {
    (await unpack(packed)).forEach(({ graphs, ...code }, at) => {
      Object.assign(this.data.regions[at], code);
      Object.assign(this.data.regions[at].graphs, graphs);
    });
    if (this.tab !== "Summary") this.draw();
    this.root.removeAttribute("aria-busy");
  }

  setTheme(isDark) {
    this.root.classList.toggle("dark", isDark);
    this.stepTab?.timeline.draw();
  }

  get place() {
    return this.history.place;
  }

  get region() {
    return this.data.regions[+this.place.region] ?? this.largest;
  }

  // The place after a change, in which null removes a key. A node does not outlast a change of region.
  changed(change) {
    const leavesRegion = change.region != null && this.data.regions[change.region] !== this.region;
    const entries = Object.entries({ ...this.place, ...(leavesRegion && { ...NO_NODE, ...NO_CODE }), ...change });
    return Object.fromEntries(entries.filter(([, value]) => value != null && value !== "").map(([key, value]) => [key, `${value}`]));
  }

  // A jump, which Back undoes.
  go(change) {
    const place = this.changed(change);
    if (JSON.stringify(place) !== JSON.stringify(this.place)) this.history.push(place);
    this.draw();
  }

  // Records what a control has changed within a tab, for when the user comes back.
  note(change) {
    this.history.replace(this.changed(change));
  }

  draw() {
    const name = oneOf(Object.keys(this.tabs), this.place.tab);
    const kept = () => ({ Step: this.stepTab, Graphs: this.graphsTab })[name];
    this.arrows.forEach((arrow, at) => fill(arrow, { "aria-disabled": `${!this.history.canTravel(at ? 1 : -1)}` }));
    if (name !== this.tab || !kept()) this.turnTo(name);
    kept()?.shown();
  }

  turnTo(name) {
    const hadFocus = this.body.matches(":focus-within") || this.bar.matches(":focus-within");
    const scroller = () => this.body.querySelector(".prose") ?? this.body;
    this.scrolled[this.tab] = scroller().scrollTop;
    for (const tab of this.bar.children) {
      fill(tab, { "aria-selected": `${tab.textContent === name}`, tabindex: tab.textContent === name ? 0 : -1 });
      if (tab.textContent === name && hadFocus) tab.focus({ preventScroll: true });
    }
    this.tab = name;
    this.body.className = name === "Step" || name === "Graphs" ? "" : "prose";
    refill(this.body, this.tabs[name](this));
    scroller().scrollTop = this.scrolled[name] ?? 0;
  }

  // Built on first use, which takes long for a large graph. Undefined if the stage is absent or still to come.
  graph(region, stage) {
    const data = STAGES.includes(stage) ? region.graphs[stage] : undefined;
    return data && (data.built ??= new Graph(region, stage));
  }

  regionChooser(onchange, regions = this.data.regions, chosen = this.region) {
    return regions.length > 1 && chooser("Region", regions, chosen, onchange, (region) => region.title);
  }

  openGraph(region, stage) {
    this.go({ tab: "Graphs", region: region.index, stage, ...NO_NODE, ...NO_CODE });
  }

  jump(regionIndex, stage, name) {
    this.linkTo(this.data.regions[regionIndex], stage, name)?.();
  }

  // A click handler that selects the node, or null if there is no such node.
  linkTo(region, stage, name) {
    const node = this.graph(region, stage)?.byName.get(name);
    return node ? () => this.graphsTab.select(node) : null;
  }
}

// Decodes gzipped JSON in base64.
function unpack(packed) {
  const text = atob(packed);
  const bytes = new Uint8Array(text.length);
  for (let at = 0; at < text.length; at++) bytes[at] = text.charCodeAt(at);
  return new Response(new Blob([bytes]).stream().pipeThrough(new DecompressionStream("gzip"))).json();
}

// Starts the explorer in the exported HTML file.
export async function page(css) {
  const [host, first, rest] = document.querySelectorAll("main, #first, #rest");
  const app = new App(await unpack(first.textContent), host, css, new PageHistory());
  await app.receive(rest.textContent);
}

// The explorer as anywidget takes it.
export const widget = (css) => ({
  async render({ model, el }) {
    const app = new App(await unpack(model.get("first")), el.appendChild(h("div")), css, new WidgetHistory());
    el.append(h("style", {}, `.${model.get("fallback_class")} { display: none; }`));
    const receive = () => model.get("rest") && app.receive(model.get("rest"));
    model.on("change:rest", receive);
    receive();
    return () => {
      model.off("change:rest", receive);
      app.listeners.abort();
    };
  },
});

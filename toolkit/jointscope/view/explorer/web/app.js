// The explorer's shell: its tabs, its theme, the links between tabs, and the two ways to start it.
import { button, chooser, fill, h, refill } from "./dom.js";
import { Graph } from "./graph.js";
import { cudagraphsTab } from "./tab_cudagraphs.js";
import { functionsTab } from "./tab_functions.js";
import { GraphsTab } from "./tab_graphs.js";
import { savedTab } from "./tab_saved.js";
import { StepTab } from "./tab_step.js";
import { streamsTab } from "./tab_streams.js";
import { summaryTab } from "./tab_summary.js";

class App {
  constructor(data, host, css) {
    this.data = data;
    this.grouping = "tensor"; // of the table of saved tensors
    this.region = data.regions.reduce((best, region) => (region.size > best.size ? region : best), data.regions[0]);
    this.graphsTab = new GraphsTab(this);
    /** @type {StepTab | undefined} */
    this.stepTab = undefined; // built on first use
    // A tab with nothing to show is left out. Step and Graphs keep their state, and fill the panel.
    const tabs = {
      Summary: summaryTab,
      Step: data.step && (() => (this.stepTab ??= new StepTab(this)).element),
      Graphs: this.region && (() => this.graphsTab.element),
      Functions: data.functions.length && functionsTab,
      "Saved tensors": data.regions.some((region) => region.saved) && savedTab,
      Streams: data.regions.some((region) => region.lanes) && streamsTab,
      "CUDA graphs": data.tree.boxes.length + data.tree.events.length && cudagraphsTab,
    };
    this.tabs = Object.fromEntries(Object.entries(tabs).filter(([, draw]) => draw));
    const tab = (name) => button(name, () => this.show(name), { role: "tab" });
    this.bar = h("div", { role: "tablist", onkeydown: (event) => this.onTabKey(event) }, Object.keys(this.tabs).map(tab));
    this.body = h("div", { role: "tabpanel" });
    const theme = button("◐", () => this.setTheme(!this.root.classList.contains("dark")), { title: "Light or dark", "aria-label": "Light or dark" });
    const header = h("header", {}, this.bar, h("span", { class: "headline", title: data.headline }, data.headline), theme);
    // A notebook treats single keys as shortcuts, such as "x" to cut the cell.
    const stopShortcuts = (event) => event.ctrlKey || event.metaKey || event.stopPropagation();
    this.root = h("div", { class: "explorer", "aria-busy": "true", onkeydown: stopShortcuts }, header, this.body);
    host.dataset.lmSuppressShortcuts = "true";
    host.attachShadow({ mode: "open" }).append(h("style", {}, css), this.root);
    this.themeWatcher = new MutationObserver(() => this.setTheme());
    this.themeWatcher.observe(document.body, { attributes: true });
    this.setTheme();
    this.show("Summary");
  }

  // Adds the other stages and the generated code, which Python sends later so that the explorer shows sooner.
  async receive(packed) {
    (await unpack(packed)).forEach(({ graphs, ...code }, at) => {
      Object.assign(this.data.regions[at], code);
      Object.assign(this.data.regions[at].graphs, graphs);
    });
    this.root.removeAttribute("aria-busy");
    if (this.graphsTab.state.graph) (this.graphsTab.drawTools(), this.graphsTab.drawPanel());
    if (this.tab === "Streams") this.show(this.tab);
  }

  // The theme is the user's choice, or else that of JupyterLab, of VS Code or of the system.
  setTheme(isDark = this.isDark) {
    this.isDark = isDark;
    const { jpThemeLight, vscodeThemeKind } = document.body.dataset;
    const hostIsDark = jpThemeLight ? jpThemeLight === "false" : vscodeThemeKind && !vscodeThemeKind.includes("light");
    this.root.classList.toggle("dark", this.isDark ?? hostIsDark ?? matchMedia("(prefers-color-scheme: dark)").matches);
    this.stepTab?.timeline.draw();
  }

  show(name) {
    const hadFocus = this.body.matches(":focus-within");
    for (const tab of this.bar.children) {
      fill(tab, { "aria-selected": `${tab.textContent === name}`, tabindex: tab.textContent === name ? 0 : -1 });
      if (tab.textContent === name && hadFocus) tab.focus({ preventScroll: true });
    }
    this.tab = name;
    this.body.className = name === "Step" || name === "Graphs" ? "" : "prose";
    refill(this.body, this.tabs[name](this)).scrollTop = 0;
    if (name === "Graphs") this.graphsTab.shown();
  }

  onTabKey({ key, target }) {
    const next = { ArrowLeft: target.previousSibling ?? this.bar.lastChild, ArrowRight: target.nextSibling ?? this.bar.firstChild }[key];
    next?.focus();
    next?.click();
  }

  // Built on first use, which takes long for a large graph. Undefined if the stage is absent or still to come.
  graph(region, stage) {
    const data = region.graphs[stage];
    return data && (data.built ??= new Graph(region, stage));
  }

  regionChooser(onchange, regions = this.data.regions, chosen = this.region) {
    const choose = (region) => onchange((this.region = region));
    return regions.length > 1 && chooser("Region", regions, chosen, choose, (region) => region.title);
  }

  openGraph(graph) {
    this.region = graph.region;
    if (this.tab !== "Graphs") this.show("Graphs");
    if (this.graphsTab.state.graph !== graph) this.graphsTab.open(graph);
  }

  select(node) {
    this.openGraph(node.graph);
    this.graphsTab.select(node);
  }

  jump(regionIndex, stage, name) {
    this.linkTo(this.data.regions[regionIndex], stage, name)?.();
  }

  // A click handler that selects the node, or null if there is no such node.
  linkTo(region, stage, name) {
    const node = this.graph(region, stage)?.byName.get(name);
    return node ? () => this.select(node) : null;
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
  const app = new App(await unpack(first.textContent), host, css);
  await app.receive(rest.textContent);
}

// The explorer as anywidget takes it.
export const widget = (css) => ({
  async render({ model, el }) {
    const app = new App(await unpack(model.get("first")), el.appendChild(h("div")), css);
    el.append(h("style", {}, `.${model.get("fallback_class")} { display: none; }`));
    const receive = () => model.get("rest") && app.receive(model.get("rest"));
    model.on("change:rest", receive);
    receive();
    return () => {
      model.off("change:rest", receive);
      app.themeWatcher.disconnect();
    };
  },
});

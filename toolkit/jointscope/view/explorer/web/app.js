// The explorer's frame: tabs, the theme, and the jumps from one view to another.

class App {
  constructor(data, host, fillsPage) {
    Object.assign(this, { data, grouping: "tensor", graphs: new Map() });
    this.region = data.regions.reduce((best, region) => (region.size > best.size ? region : best), data.regions[0]);
    this.graphsTab = new GraphsTab(this);
    this.tabs = { Summary: summaryTab, Graphs: null, Functions: functionsTab, "Saved tensors": savedTab, Streams: streamsTab, "CUDA graphs": treeTab };
    const tab = (name) => button(name, () => this.show(name), { role: "tab" });
    this.bar = h("div", { role: "tablist", onkeydown: (event) => this.walk(event) }, Object.keys(this.tabs).map(tab));
    this.body = h("div", { role: "tabpanel" });
    const theme = button("◐", () => this.setTheme((this.isDark = !this.root.classList.contains("dark"))), { title: "Light or dark", "aria-label": "Light or dark" });
    const header = h("header", {}, this.bar, h("span", { class: "headline", title: data.headline }, data.headline), theme);
    // A notebook takes single keys as commands, such as "x" to cut the cell.
    const keepKey = (event) => event.ctrlKey || event.metaKey || event.stopPropagation();
    this.root = h("div", { class: `explorer${fillsPage ? " whole" : ""}`, "aria-busy": "true", onkeydown: keepKey }, header, this.body);
    host.dataset.lmSuppressShortcuts = "true";
    host.attachShadow({ mode: "open" }).append(h("style", {}, STYLE), this.root);
    this.themeWatcher = new MutationObserver(() => this.setTheme());
    this.themeWatcher.observe(document.body, { attributes: true });
    this.setTheme();
    this.show("Summary");
  }

  // The other stages and the code, which come after the first picture.
  async receive(packed) {
    (await unpacked(packed)).forEach(({ graphs, ...code }, at) => {
      Object.assign(this.data.regions[at], code);
      Object.assign(this.data.regions[at].graphs, graphs);
    });
    this.root.removeAttribute("aria-busy");
    if (this.graphsTab.state.graph) (this.graphsTab.drawTools(), this.graphsTab.drawPanel());
    if (this.tab === "Streams") this.show(this.tab);
  }

  // The reader's choice, or JupyterLab's, or VS Code's, or the system's.
  setTheme() {
    const { jpThemeLight, vscodeThemeKind } = document.body.dataset;
    const hosts = jpThemeLight ? jpThemeLight === "false" : vscodeThemeKind && !vscodeThemeKind.includes("light");
    this.root.classList.toggle("dark", this.isDark ?? hosts ?? matchMedia("(prefers-color-scheme: dark)").matches);
  }

  show(name) {
    const hadFocus = this.body.matches(":focus-within");
    for (const tab of this.bar.children) {
      fill(tab, { "aria-selected": `${tab.textContent === name}`, tabindex: tab.textContent === name ? 0 : -1 }, []);
      if (tab.textContent === name && hadFocus) tab.focus({ preventScroll: true });
    }
    this.tab = name;
    this.body.className = this.tabs[name] ? "prose" : "";
    refill(this.body, this.tabs[name]?.(this) ?? this.graphsTab.element).scrollTop = 0;
    if (!this.tabs[name]) this.graphsTab.shown();
  }

  walk({ key, target }) {
    const next = { ArrowLeft: target.previousSibling ?? this.bar.lastChild, ArrowRight: target.nextSibling ?? this.bar.firstChild }[key];
    next?.focus();
    next?.click();
  }

  graph(region, stage) {
    const data = region.graphs[stage];
    if (data && !this.graphs.has(data)) this.graphs.set(data, new Graph(region, stage));
    return this.graphs.get(data);
  }

  regionChooser(onchange) {
    const { regions } = this.data;
    const choose = (region) => ((this.region = region), onchange());
    return regions.length > 1 && chooser("Region", regions.map((region) => [region, region.title]), this.region, choose);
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

  jump(region, stage, name) {
    this.jumpTo(this.data.regions[region], stage, name)();
  }

  // What a click does, or null if there is no such node.
  jumpTo(region, stage, name) {
    const node = this.graph(region, stage)?.byName.get(name);
    return node ? () => this.select(node) : null;
  }
}

function unpacked(packed) {
  const text = atob(packed);
  const bytes = new Uint8Array(text.length);
  for (let at = 0; at < text.length; at++) bytes[at] = text.charCodeAt(at);
  return new Response(new Blob([bytes]).stream().pipeThrough(new DecompressionStream("gzip"))).json();
}

const mount = async (host, packed, fillsPage) => new App(await unpacked(packed), host, fillsPage);

export default {
  async render({ model, el }) {
    const app = await mount(el.appendChild(h("div")), model.get("first"), false);
    el.append(h("style", {}, `.${model.get("hides")} { display: none; }`));
    const receive = () => model.get("rest") && app.receive(model.get("rest"));
    model.on("change:rest", receive);
    receive();
    return () => app.themeWatcher.disconnect();
  },
};

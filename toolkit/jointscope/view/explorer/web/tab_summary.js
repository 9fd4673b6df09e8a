// The Summary tab: what compiled, what ran eagerly, the findings and the memory timeline.
import { byteSize, h, hint, link, oneOf, refill, s, svgText, swatch, table } from "./dom.js";

const MAX_HEADROOM = 2; // a measured peak above this many times the region's would flatten the chart

export function summaryTab(app) {
  const { data } = app;
  const toRegion = (row) => () => app.go({ tab: "Graphs", region: row.region });
  const list = (texts) => h("ul", {}, texts.map((text) => h("li", {}, text)));
  return [
    data.step && [h("h2", {}, "Step"), hint(data.headline), list(data.largest), link("Open Step", () => app.go({ tab: "Step" }))],
    h("h2", {}, "Compiled"),
    !data.step && hint(data.headline),
    data.regions.length ? table(data.overview.header, data.overview.rows, toRegion) : hint("Nothing."),
    data.remarks.length > 0 && list(data.remarks),
    h("h2", {}, "Ran eagerly"),
    data.eager.length ? list(data.eager) : hint("No graph broke. Code outside the compiled functions is not listed."),
    data.checkpoints.rows && [h("p", {}, data.checkpoints.title), table(data.checkpoints.header, data.checkpoints.rows)],
    h("h2", {}, "Findings"),
    data.findings.length ? data.findings.map((finding) => findingCard(app, finding)) : hint("None."),
    data.unchecked.length > 0 && [h("h2", {}, "Not checked"), list(data.unchecked)],
    memorySection(app),
  ];
}

function findingCard(app, { severity, code, message, source, inside, fix, link: place, exact }) {
  const tab = { cudagraph: "CUDA graphs", stream: "Streams", saved: "Saved tensors", host: "Step" }[code.split("-")[0]];
  return h(
    "div",
    { class: `finding ${severity}` },
    h("p", {}, h("b", {}, `${severity} [${code}] `), message),
    source && h("p", {}, `at ${source.place} `, h("code", {}, source.text)),
    inside && h("p", {}, `inside ${inside.place} `, h("code", {}, inside.text)),
    h("p", {}, h("b", {}, "Fix: "), fix),
    h(
      "p",
      { class: "links" },
      place && link(exact ? "Show its node" : code === "graph-break" ? "Show the node before it" : "Show its region", () => app.jump(...place)),
      app.tabs[tab] && link(`Open ${tab}`, () => app.go({ tab, ...(place && { region: place[0] }) })),
    ),
  );
}

function memorySection(app) {
  const regions = app.data.regions.filter((region) => region.memory);
  const measured = app.data.peak;
  if (!regions.length) return measured != null && [h("h2", {}, "Memory"), h("p", {}, `The step peaked at ${byteSize(measured)}.`)];
  const body = h("div");
  const draw = (region) => {
    const { peak, phase, estimate, alive, others, levels } = region.memory;
    // Looked up at the click, because these graphs arrive after the summary is drawn.
    const clickOf = ({ node }) => node && (() => app.linkTo(region, ...node)?.());
    const predicted = `Region ${region.title} peaks at ${byteSize(peak)} in ${phase}${estimate ? ", before Inductor's fusion" : ""}.`;
    const whole = measured != null && ` The whole step measured ${byteSize(measured)}, with workspaces and code outside the region.`;
    const chart = h("div", {}, memoryChart(region.memory, measured), h("div", { class: "legend" }, levels.map(swatch)));
    const showsAll = app.place.alive === "all";
    const more = link(`${others.length} more, of ${byteSize(others.reduce((sum, row) => sum + row.numbers[1], 0))}`, () => (app.note({ alive: "all" }), draw(region)));
    const tensors = h("div", {}, table(["alive at the peak ▼", "size", "as"], showsAll ? [...alive, ...others] : alive, clickOf), !showsAll && others.length > 0 && more);
    refill(body, h("p", {}, predicted, whole), h("div", { class: "pair" }, chart, tensors));
  };
  const highest = regions.reduce((best, region) => (region.memory.peak > best.memory.peak ? region : best));
  const chosen = oneOf(regions, app.data.regions[+app.place.memory], highest);
  draw(chosen);
  return [h("h2", {}, "Memory"), app.regionChooser((region) => (app.note({ memory: region.index }), draw(region)), regions, chosen), body];
}

function memoryChart({ levels, peak, peakAt, backwardAt }, measured) {
  const fits = measured != null && measured <= MAX_HEADROOM * peak;
  const [width, height, top] = [380, 150, Math.max(peak, fits ? measured : 0) * 1.25];
  const y = (bytes) => height * (1 - bytes / top);
  let heights = levels[0][2].map(() => 0);
  const areas = levels.map(([, colour, level]) => {
    heights = heights.map((below, at) => below + level[at]);
    const steps = heights.map((bytes, at) => `V${y(bytes)}H${((at + 1) * width) / heights.length}`);
    return s("path", { d: `M0,${height}${steps.join("")}V${height}z`, fill: colour });
  });
  const middle = backwardAt * width;
  return s(
    "svg",
    { class: "chart", viewBox: `-64 0 ${width + 72} ${height + 20}`, role: "img", "aria-label": "Memory over the step" },
    areas.reverse(),
    s("path", { class: "axis", d: `M0,0V${height}H${width}${backwardAt < 1 ? `M${middle},${height + 16}V14` : ""}` }),
    [0, peak / 2, peak].map((bytes) => svgText(byteSize(bytes), -6, y(bytes) + 4, "end")),
    measured != null && !fits && svgText(`↑ measured ${byteSize(measured)}, off this scale`, 5, 9),
    fits && [s("path", { class: "edge plain race", "stroke-dasharray": "5 4", d: `M0,${y(measured)}H${width}` }), svgText("measured", 5, y(measured) - 5)],
    svgText("▼", peakAt * width, y(peak) - 2, "middle", "title"),
    svgText("forward", middle / 2, height + 15, "middle"),
    backwardAt < 1 && svgText("backward", (middle + width) / 2, height + 15, "middle"),
  );
}

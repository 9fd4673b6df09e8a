// The Streams tab: a timeline with one lane for each CUDA stream, as planned and as profiled.
import { chooser, count, h, hint, NO_COLOUR, oneOf, paint, refill, s, svgText, textWidth } from "./dom.js";
import { keyHandler } from "./host.js";

const LANE_HEIGHT = 30;
const ZOOMS = [1, 4, 16, 64];

export function streamsTab(app) {
  const regions = app.data.regions.filter((region) => region.lanes);
  const body = h("div");
  const chosen = () => [oneOf(regions, app.region), oneOf(ZOOMS, +app.place.zoom)];
  const draw = () => {
    const [region, zoom] = chosen();
    const { streams, plan, measured, overlap } = region.lanes;
    const chart = (bars, unit) => laneChart(streams, bars, (app.body.clientWidth - 190) * zoom, unit, (bar) => bar.node && app.linkTo(region, ...bar.node));
    refill(
      body,
      h("h2", {}, `The plan, as ${region.lanes.as}`),
      hint("A bar is an op, and leads to its node, also by the arrow keys and Enter. A line under it marks the critical path. A blue line is a wait, with a dot where the waiting op starts", plan.some((bar) => bar.missing.length) ? ". A red one is a wait that is missing." : "."),
      chart(plan, "estimated µs, before fusion"),
      h("h2", {}, "As measured"),
      measured.length
        ? [hint(`The whole step's ${count(measured.length, "kernel")}: ${overlap?.toFixed(2)} at once, on average.`), chart(measured, "µs")]
        : hint("Not measured: that takes js.capture on a GPU."),
    );
  };
  const change = (what) => (app.note(what), draw());
  const [region, zoom] = chosen();
  draw();
  const tools = [
    app.regionChooser((each) => change({ region: each.index }), regions, region),
    chooser("Zoom", ZOOMS, zoom, (each) => change({ zoom: each }), (each) => `${each}×`),
  ];
  return [h("div", { class: "tools" }, tools), body];
}

// A chart is one tab stop. The arrows move the focus along a lane, or to the nearest bar of the next lane.
function barKeys(bars, bar, open) {
  const moveTo = (next) => {
    if (!next) return;
    [bar.element.tabIndex, next.element.tabIndex] = [-1, 0];
    next.element.focus();
  };
  const lane = bars.filter((other) => other.row === bar.row);
  const across = (by) => {
    const nearness = (a, b) => by * (a.row - b.row) || Math.abs(a.start - bar.start) - Math.abs(b.start - bar.start);
    moveTo(bars.filter((other) => by * (other.row - bar.row) > 0).sort(nearness)[0]);
  };
  return keyHandler({
    ArrowLeft: () => moveTo(lane[lane.indexOf(bar) - 1]),
    ArrowRight: () => moveTo(lane[lane.indexOf(bar) + 1]),
    ArrowUp: () => across(-1),
    ArrowDown: () => across(1),
    Enter: open,
  });
}

function laneChart(streams, bars, width, unit, clickOf) {
  const total = bars.reduce((latest, bar) => Math.max(latest, bar.end), 0) || 1;
  const x = (time) => 4 + (time / total) * (width - 8);
  const y = (row) => 22 + row * LANE_HEIGHT;
  const bottom = y(streams.length);
  const drawn = bars.filter((bar) => bar.end > bar.start).sort((a, b) => a.start - b.start);
  const drawBar = (bar, at) => {
    const [w, colour, onclick] = [x(bar.end) - x(bar.start), streams[bar.row][1], clickOf(bar)];
    const text = `${bar.text}: ${(bar.end - bar.start).toFixed(1)} µs`;
    const keyboard = { role: onclick ? "button" : "img", "aria-label": `${text} on ${streams[bar.row][0]}`, tabindex: at ? -1 : 0, onkeydown: (event) => barKeys(drawn, bar, onclick)(event) };
    bar.element = s(
      "g",
      { class: `bar${colour === NO_COLOUR ? "" : " filled"}${onclick ? " jumps" : ""}`, onclick, ...keyboard },
      s("title", {}, text),
      s("rect", { x: x(bar.start), y: y(bar.row), width: w, height: 18, style: `fill:${paint(colour)}` }),
      w > textWidth(bar.text, 11) + 4 && svgText(bar.text, x(bar.start) + w / 2, y(bar.row) + 13, "middle"),
      bar.critical && s("path", { class: "critical", d: `M${x(bar.start)},${y(bar.row) + 21}h${w}` }),
    );
    return bar.element;
  };
  const arrow = (bar, style) => (at) => {
    const down = bar.row > bars[at].row;
    const [tipX, tipY] = [x(bar.start), y(bar.row) + (down ? 0 : 18)];
    const d = `M${x(bars[at].end)},${y(bars[at].row) + (down ? 18 : 0)}L${tipX},${tipY}`;
    return s("g", { class: style }, s("path", { d }), s("circle", { cx: tipX, cy: tipY, r: 2.5 }));
  };
  const step = [1, 2, 5, 10].map((each) => each * 10 ** Math.floor(Math.log10((total * 90) / width))).find((each) => each >= (total * 90) / width) ?? total;
  const ticks = Array.from({ length: Math.ceil(total / step - 0.3) }, (_, at) => +(at * step).toPrecision(6));
  const svg = s(
    "svg",
    { width, height: bottom + 18 },
    s("path", { class: "axis", d: `M0,${bottom}H${width}${ticks.map((time) => `M${x(time)},${bottom}v4`).join("")}` }),
    ticks.map((time) => svgText(`${time}`, x(time), bottom + 15)),
    bars.map((bar) => bar.begins && [s("path", { class: "axis", d: `M${x(bar.start)},2V${bottom}` }), svgText(bar.begins, x(bar.start) + 4, 13)]),
    drawn.map(drawBar),
    bars.map((bar) => [bar.waits?.map(arrow(bar, "waits")), bar.missing?.map(arrow(bar, "missing"))]),
  );
  const names = h("div", { class: "names" }, streams.map(([name]) => h("div", { title: name }, name)));
  return h("div", { class: "lanes" }, names, h("div", { class: "scrolls" }, svg), h("span"), h("span", { class: "hint" }, unit));
}

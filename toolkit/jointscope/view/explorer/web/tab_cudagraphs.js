// The CUDA graphs tab: the cudagraph tree, with a slider that highlights the path of one step.
import { h, hint, link, refill, s, shorten, svgText, swatch, table, textWidth } from "./dom.js";
import { keyHandler } from "./host.js";
import { layOut } from "./layout.js";

const MAX_CALLS = 24;

export function cudagraphsTab(app) {
  const { boxes, events, columns, kinds } = app.data.tree;
  const last = events.reduce((latest, { first, repeats }) => Math.max(latest, first + repeats - 1), 0);
  const [tree, strip, calls, inputs] = [h("div", { class: "scrolls" }), h("div"), h("div"), h("div")];
  const number = h("output");
  const slider = h("input", { type: "range", min: 0, max: last, value: app.place.step ?? last, "aria-label": "Step" });
  slider.oninput = () => (app.note({ step: slider.value }), showStep(+slider.value));
  const drawInputs = (box) => {
    const region = app.data.regions.find((each) => each.id === box.region);
    const graph = region && app.graph(region, box.phase === "backward" ? "backward" : "forward");
    refill(inputs, h("h2", {}, `Inputs of #${box.ids[0]}`), graph && link("Show its graph", () => app.openGraph(region, graph.stage)), table(["input", "is", "size"], box.inputs));
  };
  const showInputs = (box) => {
    app.note({ recording: box.ids[0] });
    drawInputs(box);
    inputs.scrollIntoView({ block: "nearest" });
  };
  const showStep = (step) => {
    const now = events.filter(({ first, repeats }) => first <= step && step < first + repeats);
    number.value = `${step} of ${last}`;
    refill(tree, treeChart(boxes, new Set(now.map((event) => event.recording)), showInputs));
    refill(strip, stripChart(events, kinds, step, last));
    refill(calls, table([`step ${step}`, ...columns], now));
  };
  showStep(+slider.value);
  for (const box of boxes) if (box.ids[0] === +app.place.recording) drawInputs(box);
  return [
    h("div", { class: "tools" }, h("label", {}, "Step", slider, number)),
    hint("Each box is a recording, below the one that ran before it. This step's are outlined. Click one for its inputs."),
    tree,
    events.length > 0 && [h("div", { class: "legend" }, Object.entries(kinds).map(swatch)), strip, calls],
    inputs,
  ];
}

function treeChart(recordings, active, showInputs) {
  const shape = (lines) => ({ lines, w: Math.max(...lines.map((line) => textWidth(line, 11.5))) + 24, h: 14 * lines.length + 10 });
  const boxes = [shape([recordings.length ? "start of a step" : "nothing was recorded"]), ...recordings.map((each) => shape(each.lines.map((line) => shorten(line, 70))))];
  const edges = recordings.map((each, at) => ({ from: (each.parent ?? -1) + 1, to: at + 1 }));
  const size = layOut(boxes, edges);
  const isActive = (at) => recordings[at - 1]?.ids.some((id) => active.has(id));
  const drawBox = (box, at) => {
    const each = recordings[at - 1];
    const handlers = each && { role: "button", tabindex: 0, onclick: () => showInputs(each), onkeydown: keyHandler({ Enter: () => showInputs(each) }) };
    return s(
      "g",
      { class: each ? `node filled${isActive(at) ? " active" : ""}` : "tag", transform: `translate(${box.x},${box.y})`, ...handlers },
      s("rect", { class: "body", width: box.w, height: box.h, rx: each?.phase === "backward" ? 1 : 7, style: each && `fill:${each.fill}` }),
      box.lines.map((line, row) => svgText(line, box.w / 2, 16 + 14 * row, "middle", row || !each ? "fact" : "title")),
    );
  };
  return s(
    "svg",
    { width: size.w + 12, height: size.h + 12, viewBox: `-6 -6 ${size.w + 12} ${size.h + 12}` },
    edges.map((edge) => s("path", { d: edge.path, class: `edge plain${isActive(edge.to) ? " active" : ""}` })),
    boxes.map(drawBox),
  );
}

function stripChart(events, kinds, step, last) {
  const names = [...new Set(events.map((event) => event.cells[0]))].slice(0, MAX_CALLS);
  const left = Math.max(...names.map((name) => textWidth(name, 11))) + 12;
  const [each, height] = [(800 - left) / (last + 1), 18 * names.length];
  const bar = ({ first, repeats, cells: [name, kind] }) =>
    names.includes(name) && s("rect", { x: left + first * each, y: 18 * names.indexOf(name) + 3, width: Math.max(1, repeats * each), height: 14, fill: kinds[kind] });
  return s(
    "svg",
    { class: "chart strip", viewBox: `0 0 804 ${height + 20}`, role: "img", "aria-label": "What was done with each call, by step" },
    names.map((name, row) => svgText(name, left - 6, 18 * row + 14, "end")),
    events.map(bar),
    s("rect", { class: "now", x: left + step * each, y: 1, width: Math.max(2, each), height: height + 1 }),
    svgText("step 0", left, height + 16),
    svgText(`step ${last}`, 800, height + 16, "end"),
  );
}

// The tab of the cudagraph tree, with a slider that lights the path of one step.

const MAX_CALLS = 24;

function treeTab(app) {
  const { boxes, events, columns, kinds } = app.data.tree;
  if (!boxes.length && !events.length) return hint('No CUDA graph was used. That takes a GPU, and mode="reduce-overhead" or js.graphed.');
  const last = events.reduce((latest, [step, repeats]) => Math.max(latest, step + repeats - 1), 0);
  const [tree, strip, calls, inputs] = [h("div", { class: "scrolls" }), h("div"), h("div"), h("div")];
  const number = h("output");
  const slider = h("input", { type: "range", min: 0, max: last, value: last, "aria-label": "Step", oninput: () => light(+slider.value) });
  const describe = (box) => {
    const region = app.data.regions.find((each) => each.id === box.region);
    const graph = region && app.graph(region, box.phase === "backward" ? "backward" : "forward");
    refill(inputs, h("h2", {}, `Inputs of #${box.ids[0]}`), graph && link("Show its graph", () => app.openGraph(graph)), table(["input", "is", "size"], box.inputs));
    inputs.scrollIntoView({ block: "nearest" });
  };
  const light = (step) => {
    const now = events.filter(([first, repeats]) => first <= step && step < first + repeats);
    number.value = `${step} of ${last}`;
    refill(tree, treeChart(boxes, new Set(now.map((event) => event[2])), describe));
    refill(strip, stripChart(events, kinds, step, last));
    refill(calls, table([`step ${step}`, ...columns], now.map((event) => event[3])));
  };
  light(last);
  return [
    h("div", { class: "tools" }, h("label", {}, "Step", slider, number)),
    hint("Each box is a recording, below the one that ran before it. This step's are outlined. Click one for its inputs."),
    tree,
    events.length > 0 && [h("div", { class: "legend" }, Object.entries(kinds).map(([kind, colour]) => swatch(kind, colour))), strip, calls],
    inputs,
  ];
}

function treeChart(recordings, lit, describe) {
  const shape = (lines) => ({ lines, w: Math.max(...lines.map((line) => textWidth(line, 11.5))) + 24, h: 14 * lines.length + 10 });
  const boxes = [shape([recordings.length ? "start of a step" : "nothing was recorded"]), ...recordings.map((each) => shape(each.lines.map((line) => shorten(line, 70))))];
  const edges = recordings.map((each, at) => ({ from: (each.parent ?? -1) + 1, to: at + 1 }));
  const size = layOut(boxes, edges);
  const isLit = (at) => recordings[at - 1]?.ids.some((id) => lit.has(id));
  const drawBox = (box, at) => {
    const each = recordings[at - 1];
    const acts = each && { role: "button", tabindex: 0, onclick: () => describe(each), onkeydown: (event) => event.key === "Enter" && describe(each) };
    return s(
      "g",
      { class: each ? `node filled${isLit(at) ? " lit" : ""}` : "tag", transform: `translate(${box.x},${box.y})`, ...acts },
      s("rect", { class: "body", width: box.w, height: box.h, rx: each?.phase === "backward" ? 1 : 7, style: each && `fill:${each.fill}` }),
      box.lines.map((line, row) => s("text", { x: box.w / 2, y: 16 + 14 * row, class: row || !each ? "fact" : "title", "text-anchor": "middle" }, line)),
    );
  };
  return s(
    "svg",
    { width: size.w + 12, height: size.h + 12, viewBox: `-6 -6 ${size.w + 12} ${size.h + 12}` },
    edges.map((edge) => s("path", { d: edge.path, class: `edge plain${isLit(edge.to) ? " lit" : ""}` })),
    boxes.map(drawBox),
  );
}

function stripChart(events, kinds, step, last) {
  const names = [...new Set(events.map((event) => event[3][0]))].slice(0, MAX_CALLS);
  const left = Math.max(...names.map((name) => textWidth(name, 11))) + 12;
  const [each, height] = [(800 - left) / (last + 1), 18 * names.length];
  const bar = ([first, repeats, , [name, kind]]) =>
    names.includes(name) && s("rect", { x: left + first * each, y: 18 * names.indexOf(name) + 3, width: Math.max(1, repeats * each), height: 14, fill: kinds[kind] });
  return s(
    "svg",
    { class: "chart strip", viewBox: `0 0 804 ${height + 20}`, role: "img", "aria-label": "What was done with each call, by step" },
    names.map((name, row) => s("text", { class: "fact", x: left - 6, y: 18 * row + 14, "text-anchor": "end" }, name)),
    events.map(bar),
    s("rect", { class: "now", x: left + step * each, y: 1, width: Math.max(2, each), height: height + 1 }),
    s("text", { class: "fact", x: left, y: height + 16 }, "step 0"),
    s("text", { class: "fact", x: 800, y: height + 16, "text-anchor": "end" }, `step ${last}`),
  );
}

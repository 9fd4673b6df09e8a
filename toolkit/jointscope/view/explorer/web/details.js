// The side panel's facts about the selected node, with links to related nodes and kernels.
import { byteSize, facts, firstFew, h, hint, link, sourceLines } from "./dom.js";
import { STAGES } from "./graph.js";
import { definitionOf } from "./listing.js";

const FIRST_LINKS = 8;

const nodeLinks = (app, nodes) =>
  nodes.length > 0 && firstFew(h("span", { class: "links" }), nodes, FIRST_LINKS, (node) => link(node.heading, () => app.graphsTab.select(node)));

// A forward op and the backward ops that differentiate it may be in different graphs.
function partnersOf(app, node) {
  const { region, stage } = node.graph;
  const graph = (other) => app.graph(region, stage === "joint" || stage === "dynamo" ? "joint" : other);
  if (node.phase === "backward" && node.fate !== "recomputed") {
    const found = ["forward", "joint"].map((other) => graph(other)?.byName.get(node.partner)).find(Boolean);
    // A run file before version 6 names the getitem of an op that returns several tensors.
    return ["forward partner", found?.op === "getitem" ? found.inputs : found ? [found] : []];
  }
  const joint = app.graph(region, "joint");
  const origin = stage === "dynamo" ? node.name : node.origin;
  const own = (graph("backward")?.nodes ?? []).filter((other) => other.partner === node.name && stage !== "dynamo");
  // One user op may decompose into several, and a backward op names only one of those as its partner.
  const shared = (graph("backward")?.nodes ?? []).filter((other) => origin && joint.byName.get(other.partner)?.origin === origin);
  return ["backward partner", own.length ? own : shared];
}

// The node that stands for `node` in another stage's graph: the same op, or else its partner.
export function counterpart(app, node, graph) {
  if (node.graph === graph) return node;
  const same = graph.sameOp(node, node.graph.stage);
  const found = same.length ? same : partnersOf(app, node)[1].flatMap((partner) => graph.sameOp(partner, partner.graph.stage));
  const score = (other) => 10 * +(other.phase === node.phase) + other.prominence;
  return found.toSorted((a, b) => score(b) - score(a))[0];
}

// The rows for a node's kernels, and for the lines of Inductor's code that launch them for this node.
function kernelRows(app, node, stages) {
  const { code } = node.graph.region;
  const [kernels, launches] = [new Map(), new Map()];
  for (const { graph, kernels: names, kernelLines } of ["forward", "backward"].flatMap((stage) => stages[stage] ?? [])) {
    const { stage } = graph;
    const codeLink = (text, marks) => link(text, () => app.graphsTab.showCode(stage, marks));
    for (const name of code[stage] ? names : []) {
      // Layers share a kernel. A run file before version 6 does not say which of its launches is whose.
      const all = graph.launches.get(name) ?? [];
      const own = all.filter((line) => all.length === 1 || kernelLines.includes(line));
      for (const line of own) launches.set(`${stage} ${line}`, codeLink(`${stage} line ${line}`, { line }));
      if (!own.length && all.length) launches.set(`${stage} ${name}`, codeLink(`one of ${all.length} lines; this run does not say which`, { kernel: name }));
      if (kernels.has(stage + name)) continue;
      const short = name.length > 26 ? `${name.slice(0, 19)}…${name.slice(-6)}` : name;
      const line = definitionOf(code[stage], name) || own[0];
      kernels.set(stage + name, h("div", { title: name }, `${stage}: `, codeLink(short, line ? { line } : { kernel: name })));
    }
  }
  return [
    ["Inductor kernel", kernels.size ? [...kernels.values()] : node.computes && code.forward && "none: it is a view, or was optimised away"],
    ["launched at", launches.size > 0 && h("span", { class: "links" }, [...launches.values()])],
  ];
}

export function details(app, node) {
  const { region, stage } = node.graph;
  const present = STAGES.filter((other) => region.graphs[other]);
  const stages = Object.fromEntries(present.map((other) => [other, other === stage ? [node] : app.graph(region, other).sameOp(node, stage)]));
  const elsewhere = present.filter((other) => other !== stage && stages[other].length);
  const [partnerKind, partners] = partnersOf(app, node);
  const reason = node.fate && new Map(region.reasons).get(node.name);
  const racing = node.races.map((name) => node.graph.byName.get(name));
  const rows = [
    ["op", node.computes ? node.op : node.kind],
    ["part of", node.decomposedFrom],
    ["tensor", node.type && `${node.type}${node.nbytes == null ? "" : `, ${byteSize(node.nbytes)}`}`],
    ["module", node.module],
    ["class", node.graph.classes.get(node.module)],
    ["source", node.source && sourceLines(node.source)],
    [node.fate, node.fate && (reason ?? "yes")],
    ["stream", node.stream],
    ...node.notes,
    ["races with", racing.length > 0 && [nodeLinks(app, racing.filter(Boolean)), racing.includes(undefined) && " the caller's stream"]],
    [partnerKind, nodeLinks(app, partners)],
    ...kernelRows(app, node, stages),
    ["same op", elsewhere.length > 0 && elsewhere.map((other) => h("div", { class: "links", "data-stage": other }, `${other}:`, nodeLinks(app, stages[other])))],
    ["reads", nodeLinks(app, node.inputs)],
    ["waits for", nodeLinks(app, node.waits)],
    ["read by", nodeLinks(app, node.users)],
    ["returned as", node.outputs.join(", ")],
  ];
  return [
    h("h3", {}, node.heading),
    !node.parent && hint("No op reads this, so it is not drawn."),
    facts(rows),
  ];
}

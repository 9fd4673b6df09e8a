// The side panel's facts about the selected node, with links to related nodes and kernels.
import { byteSize, facts, h, hint, link, refill, sourceLines } from "./dom.js";
import { STAGES } from "./graph.js";

const FIRST_LINKS = 8;

function nodeLinks(app, nodes) {
  const each = (node) => link(node.computes ? node.name : node.heading, () => app.select(node));
  const list = h("span", { class: "links" }, nodes.slice(0, FIRST_LINKS).map(each));
  const rest = nodes.length - FIRST_LINKS;
  if (rest > 0) list.append(link(`${rest} more`, () => refill(list, nodes.map(each))));
  return nodes.length > 0 && list;
}

// A forward op and the backward ops that differentiate it may be in different graphs.
function partnersOf(app, node) {
  const { region, stage } = node.graph;
  const graph = (other) => app.graph(region, stage === "joint" || stage === "dynamo" ? "joint" : other);
  if (node.phase === "backward" && node.fate !== "recomputed") {
    const found = ["forward", "joint"].map((other) => graph(other)?.byName.get(node.partner)).find(Boolean);
    return ["forward partner", found ? [found] : []];
  }
  const joint = app.graph(region, "joint");
  const origin = stage === "dynamo" ? node.name : node.origin;
  const own = (graph("backward")?.nodes ?? []).filter((other) => other.partner === node.name && stage !== "dynamo");
  // One user op may decompose into several, and a backward op names only one of those as its partner.
  const shared = (graph("backward")?.nodes ?? []).filter((other) => origin && joint.byName.get(other.partner)?.origin === origin);
  return ["backward partner", own.length ? own : shared];
}

function kernelsOf(app, node, stages) {
  const lowered = ["forward", "backward"].flatMap((stage) => (stages[stage] ?? []).filter((other) => other.computes));
  const pairs = new Map(lowered.flatMap((other) => other.kernels.map((name) => [other.graph.stage + name, [other.graph.stage, name]])));
  const each = ([stage, name]) => {
    const short = name.length > 26 ? `${name.slice(0, 19)}…${name.slice(-6)}` : name;
    return h("div", { title: name }, `${stage}: `, link(short, () => app.graphsTab.showCode(node.graph.region, stage, name)));
  };
  if (pairs.size) return [...pairs.values()].map(each);
  return node.computes && node.graph.region.code.forward && "none: it is a view, or was optimised away";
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
    ["tensor", node.type && `${node.type}${node.nbytes == null ? "" : `, ${byteSize(node.nbytes)}`}`],
    ["module", node.module],
    ["source", node.source && sourceLines(node.source)],
    [node.fate, node.fate && (reason ?? "yes")],
    ["stream", node.stream],
    ...node.notes,
    ["races with", racing.length > 0 && [nodeLinks(app, racing.filter(Boolean)), racing.includes(undefined) && " the caller's stream"]],
    [partnerKind, nodeLinks(app, partners)],
    ["Inductor kernel", kernelsOf(app, node, stages)],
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

// The FX graph of one stage: its nodes, and its folds, which are collapsible groups such as a module's ops.

export const STAGES = ["dynamo", "joint", "forward", "backward"];
// A part is a node or a fold.
export const nodesIn = (part) => part.nodes ?? [part];

export class Graph {
  constructor(region, stage) {
    const data = region.graphs[stage];
    this.region = region;
    this.stage = stage;
    this.moved = new Map(region.moved); // saved tensors that the memory plan offloads or compresses
    this.colourings = data.colourings;
    this.launches = new Map(data.launches); // for each kernel, the lines of Inductor's code that launch it
    this.classes = new Map(region.classes); // by module
    this.classPaths = new Map();
    const { name, op, kind, phase, stream, module, label, fate, origin, partner, kernels, nbytes, computes } = data.columns;
    const { role, type, source, inputs, waits_for: waits, races_with: races, heading, notes } = data.columns;
    const { kernel_lines: kernelLines, decomposed_from: decomposedFrom, prominence, call } = data.columns;
    // Spelled out, because objects of one shape are several times as quick to make.
    this.nodes = name.map((_, at) => ({
      at, graph: this, parent: null, side: null, users: [], outputs: [], computes: computes[at],
      name: name[at], op: op[at], kind: kind[at], phase: phase[at], stream: stream[at], module: module[at],
      label: label[at], fate: fate[at], origin: origin[at], partner: partner[at], kernels: kernels[at],
      nbytes: nbytes[at], role: role[at], type: type[at], source: data.sources[source[at]], inputs: inputs[at],
      waits: waits[at], races: races[at], heading: heading[at], notes: notes[at], kernelLines: kernelLines[at],
      decomposedFrom: decomposedFrom[at], prominence: prominence[at], call: call[at],
    }));
    this.byName = new Map(this.nodes.map((node) => [node.name, node]));
    for (const [at, label] of data.outputs) this.nodes[at].outputs.push(label);
    this.sides = data.sides.map((side) => this.linkFold(side, null, side.label));
    const named = (names) => (names.length ? names.map((each) => this.byName.get(each)).filter(Boolean) : names);
    for (const node of this.nodes) {
      [node.inputs, node.waits] = [named(node.inputs), named(node.waits)];
      if (node.parent) for (const input of node.inputs) input.users.push(node);
    }
    // Python names a race only on its later node.
    const pairs = this.nodes.flatMap((node) => named(node.races).map((earlier) => [earlier, node.name]));
    for (const [earlier, later] of pairs) earlier.races = [...new Set([...earlier.races, later])];
  }

  // Replaces node indices by nodes, and sets each part's parent and side (forward or backward).
  linkFold(fold, parent, side) {
    Object.assign(fold, { parent, side, shown: 0 });
    fold.parts = fold.parts.map((part) =>
      typeof part === "number" ? Object.assign(this.nodes[part], { parent: fold, side }) : this.linkFold(part, fold, side),
    );
    fold.nodes = fold.parts.flatMap(nodesIn);
    return fold;
  }

  // Opens the folds that contain a part. A fold of repeated layers shows the copy that contains it.
  reveal(part) {
    for (; part.parent; part = part.parent) {
      part.parent.open = true;
      if (part.parent.kind === "repeat") part.parent.shown = part.parent.parts.indexOf(part);
    }
  }

  // The classes of a module and of those around it, innermost first.
  classesAround(module) {
    if (!module) return [];
    if (!this.classPaths.has(module)) {
      const outer = this.classesAround(module.slice(0, Math.max(0, module.lastIndexOf("."))));
      this.classPaths.set(module, [this.classes.get(module), ...outer].filter(Boolean));
    }
    return this.classPaths.get(module);
  }

  // The nearest producers and consumers of a node, in graph order.
  neighbourhood(centre, hops, limit) {
    const found = new Set([centre]);
    let [up, down] = [[centre], [centre]];
    const fresh = (node) => node.parent && !found.has(node) && found.size < limit && found.add(node);
    for (let hop = 0; hop < hops; hop++) {
      up = up.flatMap((node) => [...node.inputs, ...node.waits]).filter(fresh);
      down = down.flatMap((node) => node.users).filter(fresh);
    }
    return [...found].sort((a, b) => a.at - b.at);
  }

  // This graph's nodes for the same op as `node`, which is from `stage`. Must agree with Python's region.links.
  sameOp(node, stage) {
    const matches = (other) => {
      if (node.label && !node.computes && other.label === node.label) return true;
      if (this.stage === "dynamo") return other.name === node.origin;
      if (stage === "dynamo") return other.origin === node.name;
      return other.name === node.name && (other.op === node.op || [other.kind, node.kind].includes("saved"));
    };
    return this.nodes.filter(matches);
  }
}

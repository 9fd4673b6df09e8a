// One stage's nodes and folds, and the links from a node to others.

class Graph {
  constructor(region, stage) {
    const data = region.graphs[stage];
    Object.assign(this, { region, stage, colourings: data.colourings, moved: new Map(region.moved) });
    const { name, op, kind, phase, stream, module, label, fate, origin, partner, kernels, nbytes } = data.columns;
    const { role, type, source, inputs, waits_for: waits, races_with: races, heading, notes } = data.columns;
    // Spelled out, because objects of one shape are several times as quick to make.
    this.nodes = name.map((_, at) => ({
      at, graph: this, parent: null, side: null, users: [], outputs: [],
      name: name[at], op: op[at], kind: kind[at], phase: phase[at], stream: stream[at], module: module[at],
      label: label[at], fate: fate[at], origin: origin[at], partner: partner[at], kernels: kernels[at],
      nbytes: nbytes[at], role: role[at], type: type[at], source: data.sources[source[at]], inputs: inputs[at],
      waits: waits[at], races: races[at], heading: heading[at], notes: notes[at],
      computes: ["op", "accumulation", "sync"].includes(kind[at]),
    }));
    this.byName = new Map(this.nodes.map((node) => [node.name, node]));
    for (const [at, label] of data.outputs) this.nodes[at].outputs.push(label);
    this.sides = data.sides.map((side) => this.adopt(side, null, side.label));
    const named = (names) => (names.length ? names.map((each) => this.byName.get(each)).filter(Boolean) : names);
    for (const node of this.nodes) {
      [node.inputs, node.waits] = [named(node.inputs), named(node.waits)];
      if (node.parent) for (const input of node.inputs) input.users.push(node);
    }
  }

  adopt(fold, parent, side) {
    Object.assign(fold, { parent, side, shown: 0 });
    fold.parts = fold.parts.map((part) =>
      typeof part === "number" ? Object.assign(this.nodes[part], { parent: fold, side }) : this.adopt(part, fold, side),
    );
    fold.nodes = [];
    for (const part of fold.parts) for (const node of nodesIn(part)) fold.nodes.push(node);
    return fold;
  }

  // Opens each box around it, and turns each repeat to the copy that has it.
  reveal(part) {
    for (; part.parent; part = part.parent) {
      part.parent.open = true;
      if (part.parent.kind === "repeat") part.parent.shown = part.parent.parts.indexOf(part);
    }
  }

  // Every word must be in the node. Its line's text counts only if nothing else fits, since ops share lines.
  search(text) {
    const words = text.toLowerCase().split(/\s+/).filter(Boolean);
    const own = ({ name, heading, op, module, type, stream, source, role }) => [name, heading, op, module, type, stream, source?.place, role];
    const find = (fields) =>
      this.nodes.filter((node) => {
        const all = node.parent ? fields(node).join("\n").toLowerCase() : "";
        return words.length && words.every((word) => all.includes(word));
      });
    const found = find(own);
    const isNamed = (node) => words.includes(node.name.toLowerCase());
    return found.length ? found.sort((a, b) => isNamed(b) - isNamed(a)) : find((node) => [...own(node), node.source?.text, ...node.kernels]);
  }

  // What feeds it and what it feeds, nearest first.
  around(centre, hops, limit) {
    const found = new Set([centre]);
    let [up, down] = [[centre], [centre]];
    const fresh = (node) => node.parent && !found.has(node) && found.size < limit && found.add(node);
    for (let hop = 0; hop < hops; hop++) {
      up = up.flatMap((node) => [...node.inputs, ...node.waits]).filter(fresh);
      down = down.flatMap((node) => node.users).filter(fresh);
    }
    return [...found].sort((a, b) => a.at - b.at);
  }

  // As region.links has it in Python.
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

const nodesIn = (part) => part.nodes ?? [part];

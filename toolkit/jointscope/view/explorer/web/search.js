// Finds nodes by words, ranks them by what the user wrote, and says why each one matches.

// From the most telling to the least. Each has the words that introduce it in a reason.
/** @type {[string, (node: any) => string | string[]][]} */
const FIELDS = [
  ["from your call of", (node) => node.call],
  ["its op is", (node) => node.computes && node.op],
  ["part of", (node) => node.decomposedFrom],
  ["named", (node) => node.heading],
  ["named", (node) => node.name],
  ["in module", (node) => node.module],
  ["in class", (node) => node.graph.classesAround(node.module)],
  ["Dynamo names it", (node) => node.origin],
  ["on the line", (node) => node.computes && node.source?.text],
  ["at", (node) => node.source && `${node.source.place} in ${node.source.in}`],
  ["of type", (node) => node.type],
  ["on stream", (node) => node.stream],
  ["drawn as", (node) => node.role],
];
// A fused kernel has the names of all its ops, and layers share it. So it only counts if nothing else matches.
/** @type {typeof FIELDS} */
const WITH_KERNELS = [...FIELDS, ["in kernel", (node) => node.kernels]];

// A map from each node that has every word to the reason, best first. Among equals, earlier graphs come first.
export function search(graphs, text) {
  const words = text.toLowerCase().split(/\s+/).filter(Boolean);
  const nodes = words.length ? graphs.flatMap((graph) => graph.nodes.filter((node) => node.parent)) : [];
  const find = (fields) => nodes.flatMap((node) => match(node, words, fields) ?? []);
  const found = find(FIELDS);
  const isBackward = ({ node }) => +(node.phase === "backward");
  const hits = (found.length ? found : find(WITH_KERNELS)).sort((a, b) => a.rank - b.rank || isBackward(a) - isBackward(b) || b.node.prominence - a.node.prominence);
  return new Map(hits.map(({ node, why }) => [node, why]));
}

function match(node, words, fields) {
  const values = fields.map(([, read]) => read(node) || "");
  const texts = values.map((value) => `${value}`.toLowerCase());
  const reasons = new Set();
  let rank = 0;
  for (const word of words) {
    const whole = texts.findIndex((text) => hasWhole(text, word));
    const at = whole >= 0 ? whole : texts.findIndex((text) => text.includes(word));
    if (at < 0) return null;
    // A node's exact name beats all, and a whole word beats a part of one.
    rank += word === node.name.toLowerCase() ? -1 : whole >= 0 ? at : fields.length + at;
    reasons.add(`${fields[at][0]} ${[values[at]].flat().find((value) => value.toLowerCase().includes(word)) ?? values[at]}`);
  }
  return { node, rank, why: [...reasons].join("; ") };
}

function hasWhole(text, word) {
  for (let at = text.indexOf(word); at >= 0; at = text.indexOf(word, at + 1)) {
    if (!/[a-z]/.test(text.charAt(at - 1) + text.charAt(at + word.length))) return true;
  }
  return false;
}

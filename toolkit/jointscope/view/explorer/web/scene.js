// Measures and draws the visible part of a graph. An open fold is a frame, which is laid out by itself.
// A tag is a small round box that stands for a node outside the frame, so that no edge has to leave it.
import { fill, NO_COLOUR, paint, s, shorten, svgText, textWidth } from "./dom.js";
import { nodesIn } from "./graph.js";
import { layOut } from "./layout.js";

const PAD = 12;
export const HEADER = 28;
const MAX_CHARS = 44;
const MAX_TAGS = 4; // a fold with more inputs from outside its frame gets no tags for them
const MAX_READERS = 6; // of one tag

// A box is {part, x, y, w, h}, with `lines` if it is closed and `boxes` and `edges` if it is a frame.
function sized(box, lines, extra = 0) {
  box.lines = lines.filter(Boolean).map((line) => shorten(line, MAX_CHARS));
  const widths = box.lines.map((line, at) => (at || box.tag ? textWidth(line, 11) : textWidth(line, 12.5, 600)));
  return Object.assign(box, { w: Math.max(...widths) + 20, h: 14 * box.lines.length + (box.tag ? 6 : 10) + extra });
}

// The last name in a module's path, with any numbers after it: "h.0".
const lastName = (module) => module.match(/[^.]*(\.\d+)*$/)[0];

// A label without the path of the module whose frame it is drawn in.
function relative(label, frame) {
  while (frame && frame.kind !== "module") frame = frame.parent;
  if (!frame || !label) return label;
  const own = frame.label.replace(/: own ops$/, "");
  const short = (name) => {
    const rest = name.slice(own.length + 1);
    if (name === `${own}: own ops`) return "own ops";
    return !name.startsWith(`${own}.`) ? name : /^\d/.test(rest) ? `${lastName(own)}.${rest}` : rest;
  };
  return label === own ? "" : label.split(" … ").map(short).join(" … ");
}

// The short name of a node's module, if that is not the module of `here`.
const placeOf = (node, here) => (node.computes && node.module && node.module !== here.module ? lastName(node.module) : null);

function measureNode(node, frame) {
  const op = node.op.match(/^(?:aten|prims|streams|jointscope|_c10d_functional)\.([^.]+)/)?.[1] ?? node.op;
  const renamed = node.computes && !node.heading.includes(op.replace(/^_+|_+$/g, ""));
  const fate = node.fate === "saved" && node.computes && (node.graph.moved.get(node.name) ?? "saved");
  const facts = [renamed && shorten(op, 28), node.type, node.stream && `on ${node.stream}`, fate];
  const isMarked = ["Triton kernel", "collective"].includes(node.role);
  const where = node.computes && relative(node.module, frame);
  return sized({ part: node }, [node.heading, isMarked && node.role, facts.filter(Boolean).join(" · "), where]);
}

export function measure(part, frame) {
  if (!part.parts) return measureNode(part, frame);
  const label = relative(part.label, frame) || part.label;
  if (!part.open) return sized({ part }, [`▸ ${label}`, ...part.lines], 6);
  // A fold of repeated layers shows one copy at a time.
  const copy = part.kind === "repeat" ? part.parts[part.shown] : part;
  const name = copy === part ? label : relative(copy.label, frame) || copy.label;
  const title = `${part.kind === "side" ? "" : "▾ "}${shorten(name, MAX_CHARS)}`;
  const lines = copy === part ? part.lines : [`${part.shown + 1} of ${part.parts.length} identical`, ...copy.lines];
  const facts = shorten(lines.filter((line) => !line.startsWith("on ")).join(" · "), 60);
  const box = measureLevel(copy.parts, copy, true);
  const w = Math.max(box.w + 2 * PAD, textWidth(title, 12.5, 600) + textWidth(facts, 11) + (copy === part ? 34 : 84));
  return { ...box, part, title, facts, w, h: box.h + HEADER + PAD, left: (w - box.w) / 2, top: HEADER };
}

// Lays out the parts of one frame. With `hasTags`, edges from and to other frames end in tags.
export function measureLevel(parts, frame, hasTags) {
  const inner = parts.map((part) => measure(part, frame));
  const boxOf = new Map();
  for (const box of inner) for (const node of nodesIn(box.part)) boxOf.set(node, box);
  const [above, below, links, tags] = [[], [], new Map(), new Map()];
  const connect = (from, to, style) => {
    const its = links.get(from) ?? links.set(from, new Map()).get(from);
    if (its.get(to) !== "race" && (style || !its.has(to))) its.set(to, style);
  };
  const tag = (list, text, node, kind) => (list.push(sized({ tag: kind, target: node }, [text])), list.at(-1));
  for (const box of inner) {
    const nodes = nodesIn(box.part);
    const outside = new Map();
    const follow = (source, node, style) => {
      if (!source?.parent) return;
      const [from, crosses] = [boxOf.get(source), source.side !== node.side];
      if (from && from !== box) connect(from, box, style || (crosses ? "crosses" : ""));
      else if (!from && hasTags && (!box.part.parts || (!crosses && source.type))) outside.set(source, style);
    };
    const leaving = [];
    for (const node of nodes) {
      for (const source of node.inputs) follow(source, node, "");
      for (const source of node.waits) follow(source, node, "wait");
      for (const other of node.races.map((name) => node.graph.byName.get(name))) if (other?.at < node.at) follow(other, node, "race");
      for (const user of node.users) if (user.side === node.side && !boxOf.has(user)) leaving.push(user);
    }
    for (const [source, style] of box.part.parts && outside.size > MAX_TAGS ? [] : outside) {
      const crosses = source.side !== nodes[0].side;
      const kind = crosses ? (source.fate === "recomputed" ? "recomputed" : "saved") : "outside";
      const place = placeOf(source, nodes.at(-1));
      const name = shorten(source.heading, 24);
      const text = crosses ? `${kind} ${name}` : place ? `${name} from ${place}` : name;
      const known = tags.get(source);
      // A size or a mask that every op reads gets several tags, since its edges would tangle the layout.
      if (!known || links.get(known).size >= MAX_READERS)
        tags.set(source, tag(above, text, source, kind));
      connect(tags.get(source), box, style);
    }
    if (hasTags && leaving.length) {
      const places = new Set(leaving.map((user) => placeOf(user, nodes.at(-1)) ?? user.heading));
      const text = `to ${[...places][0]}${places.size > 1 ? ` and ${places.size - 1} more` : ""}`;
      connect(box, tag(below, text, leaving[0], "outside"), "");
    }
    for (const label of box.part.outputs ?? []) connect(box, tag(below, label, box.part, "output"), "");
  }
  const boxes = [...above, ...inner, ...below];
  boxes.forEach((box, at) => (box.index = at));
  // The layout needs every edge to point down. Only a race's can point up.
  const edge = (a, b, style) => ({ from: Math.min(a.index, b.index), to: Math.max(a.index, b.index), style });
  const edges = [...links].flatMap(([from, its]) => [...its].map(([to, style]) => edge(from, to, style)));
  return { boxes, edges, left: 0, top: 0, ...layOut(boxes, edges) };
}

// `view` has the colouring, the search's hits and the handlers. `view.boxes` collects the selectable boxes.
export function drawLevel(level, view, x, y, isShaded = true) {
  const group = s("g", { transform: `translate(${level.left},${level.top})` });
  for (const edge of level.edges) {
    edge.element = s("path", { d: edge.path, class: `edge ${edge.style}` });
    for (const end of [edge.from, edge.to]) (level.boxes[end].touching ??= []).push(edge.element);
    group.append(edge.element);
  }
  for (const box of level.boxes) {
    box.absolute = { x: x + level.left + box.x, y: y + level.top + box.y };
    box.element = box.boxes ? drawFrame(box, view, isShaded) : drawClosed(box, view);
    group.append(fill(box.element, { transform: `translate(${box.x},${box.y})` }));
    if (box.part?.kind !== "side") view.boxes.push(box);
  }
  return group;
}

function drawFrame(box, view, isShaded) {
  const fold = box.part;
  const showCopy = (text, by, x) =>
    s(
      "g",
      { class: "turn", role: "button", "aria-label": by > 0 ? "Next copy" : "Previous copy", onclick: () => view.showCopy(fold, by) },
      s("rect", { x, y: 4, width: 20, height: 18, rx: 4 }),
      svgText(text, x + 10, 17, "middle", ""),
    );
  return s(
    "g",
    { class: `frame ${fold.kind}${isShaded ? " shaded" : ""}` },
    s("rect", { class: "body", width: box.w, height: box.h, rx: 8 }),
    s(
      "g",
      { class: "head", onclick: fold.kind !== "side" && (() => view.activate(box)) },
      s("rect", { width: box.w, height: HEADER - 4 }),
      s("text", { x: 10, y: 18 }, s("tspan", { class: "title" }, box.title), s("tspan", { dx: 10, class: "fact" }, box.facts)),
    ),
    fold.kind === "repeat" && [showCopy("‹", -1, box.w - 48), showCopy("›", 1, box.w - 25)],
    drawLevel(box, view, box.absolute.x, box.absolute.y, !isShaded),
  );
}

function drawClosed(box, view) {
  const { part, w, h: height } = box;
  const nodes = part ? nodesIn(part) : [];
  const colour = part && !part.parts ? view.colouring.legend[view.colouring.of[part.at]][1] : NO_COLOUR;
  const hits = nodes.filter((node) => view.hits.has(node)).length;
  const classes = [
    box.tag ? `tag ${box.tag}` : part.parts ? "fold" : `node ${part.role.split(" ")[0].toLowerCase()}`,
    colour !== NO_COLOUR && "filled",
    nodes.some((node) => node.races.length) && "races",
    hits && "hit",
  ];
  const rx = box.tag ? 10 : part.side === "forward" ? 7 : 1;
  const body = (shift) => s("rect", { class: "body", x: shift, y: shift, width: w, height, rx, style: !box.tag && !part.parts && `fill:${paint(colour)}` });
  return s(
    "g",
    { class: classes.filter(Boolean).join(" "), role: "button", "aria-label": box.lines.join(", "), onclick: () => view.activate(box) },
    s("title", {}, part?.label && part.parts ? part.label : (part ?? box.target).name),
    part?.kind === "repeat" && [body(7), body(3.5)],
    body(0),
    part && s("rect", { class: "ring", x: -4, y: -4, width: w + 8, height: height + 8, rx: rx + 3 }),
    box.lines.map((line, at) => svgText(line, w / 2, (box.tag ? 14 : 16) + 14 * at, "middle", at || box.tag ? "fact" : "title")),
    part?.parts && colourBar(nodes, view.colouring, w, height),
    part?.parts && hits && svgText(`${hits} found`, w - 4, -7, "end", "hits"),
  );
}

// A bar under a closed fold, with each colour's share of the ops inside.
function colourBar(all, colouring, width, height) {
  const nodes = all.filter((node) => node.computes);
  const shares = colouring.legend.map(() => 0);
  for (const node of nodes) shares[colouring.of[node.at]] += (width - 12) / nodes.length;
  let x = 6;
  return shares.map((share, at) => {
    const colour = colouring.legend[at][1];
    const style = `fill:${colour === NO_COLOUR ? "var(--line)" : colour}`;
    return share && s("rect", { x: (x += share) - share, y: height - 8, width: share, height: 5, style });
  });
}

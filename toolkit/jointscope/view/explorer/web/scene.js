// Measures and draws the open part of a graph. Each open box is laid out by itself.

const PAD = 12;
const HEAD = 28;
const LONGEST = 44;
// A box with more sources outside its frame than this gets no tags for them.
const MAX_TAGS = 4;
const MAX_READERS = 6;

// A box is {part, x, y, w, h}, with `lines` if it is closed and `boxes` and `edges` if it is a frame.
function sized(box, lines, extra = 0) {
  box.lines = lines.filter(Boolean).map((line) => shorten(line, LONGEST));
  const widths = box.lines.map((line, at) => (at || box.tag ? textWidth(line, 11) : textWidth(line, 12.5, 600)));
  return Object.assign(box, { w: Math.max(...widths) + 20, h: 14 * box.lines.length + (box.tag ? 6 : 10) + extra });
}

// The last name in a module's path, with any numbers after it: "h.0".
const lastName = (module) => module.match(/[^.]*(\.\d+)*$/)[0];

// Without the name of the module that it is drawn in.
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

// Where a node outside the frame is, as seen from `here`.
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

function measure(part, frame) {
  if (!part.parts) return measureNode(part, frame);
  const label = relative(part.label, frame) || part.label;
  if (!part.open) return sized({ part }, [`▸ ${label}`, ...part.lines], 6);
  // Of a repeat, one copy stands for all.
  const copy = part.kind === "repeat" ? part.parts[part.shown] : part;
  const title = copy === part ? label : relative(copy.label, frame) || copy.label;
  const facts = copy === part ? part.lines : [`${part.shown + 1} of ${part.parts.length} alike`, ...copy.lines];
  const box = measureLevel(copy.parts, copy, true);
  box.title = `${part.kind === "side" ? "" : "▾ "}${shorten(title, LONGEST)}`;
  box.facts = shorten(facts.filter((line) => !line.startsWith("on ")).join(" · "), 60);
  const heading = textWidth(box.title, 12.5, 600) + textWidth(box.facts, 11) + (copy === part ? 34 : 84);
  const w = Math.max(box.w + 2 * PAD, heading);
  return Object.assign(box, { part, w, h: box.h + HEAD + PAD, left: (w - box.w) / 2, top: HEAD });
}

// With `hasTags`, tags stand for what comes from outside and what leaves.
function measureLevel(parts, frame, hasTags) {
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
      for (const name of node.races) follow(node.graph.byName.get(name), node, "race");
      for (const user of node.users) if (user.side === node.side && !boxOf.has(user)) leaving.push(user);
    }
    for (const [source, style] of box.part.parts && outside.size > MAX_TAGS ? [] : outside) {
      const crosses = source.side !== nodes[0].side;
      const kind = crosses ? (source.fate === "recomputed" ? "recomputed" : "saved") : "outside";
      const place = placeOf(source, nodes.at(-1));
      const name = shorten(source.heading, 24);
      const text = crosses ? `${kind} ${name}` : place ? `${name} from ${place}` : name;
      const known = tags.get(source);
      // A size or a mask that all read would tie the whole frame together.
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
  const places = new Map(boxes.map((box, at) => [box, at]));
  const edges = [...links].flatMap(([from, its]) =>
    [...its].map(([to, style]) => {
      const [a, b] = [places.get(from), places.get(to)];
      return { from: Math.min(a, b), to: Math.max(a, b), style }; // only a race can point up
    }),
  );
  return { boxes, edges, left: 0, top: 0, ...layOut(boxes, edges) };
}

// `view` has the colouring, the search's hits and the handlers. `view.boxes` collects all that can be chosen.
function drawLevel(level, view, x, y, isShaded = true) {
  const group = s("g", { transform: `translate(${level.left},${level.top})` });
  for (const edge of level.edges) {
    edge.element = s("path", { d: edge.path, class: `edge ${edge.style}` });
    for (const end of [edge.from, edge.to]) (level.boxes[end].touching ??= []).push(edge.element);
    group.append(edge.element);
  }
  for (const box of level.boxes) {
    box.absolute = { x: x + level.left + box.x, y: y + level.top + box.y };
    box.element = box.boxes ? drawFrame(box, view, isShaded) : drawClosed(box, view);
    fill(box.element, { transform: `translate(${box.x},${box.y})` }, []);
    group.append(box.element);
    if (box.part?.kind !== "side") view.boxes.push(box);
  }
  return group;
}

function drawFrame(box, view, isShaded) {
  const fold = box.part;
  const turn = (text, by, x) =>
    s(
      "g",
      { class: "turn", role: "button", "aria-label": by > 0 ? "Next copy" : "Previous copy", onclick: () => view.turn(fold, by) },
      s("rect", { x, y: 4, width: 20, height: 18, rx: 4 }),
      s("text", { x: x + 10, y: 17, "text-anchor": "middle" }, text),
    );
  return s(
    "g",
    { class: `frame ${fold.kind}${isShaded ? " shaded" : ""}` },
    s("rect", { class: "body", width: box.w, height: box.h, rx: 8 }),
    s(
      "g",
      { class: "head", onclick: fold.kind !== "side" && (() => view.activate(box)) },
      s("rect", { width: box.w, height: HEAD - 4 }),
      s("text", { x: 10, y: 18 }, s("tspan", { class: "title" }, box.title), s("tspan", { dx: 10, class: "fact" }, box.facts)),
    ),
    fold.kind === "repeat" && [turn("‹", -1, box.w - 48), turn("›", 1, box.w - 25)],
    drawLevel(box, view, box.absolute.x, box.absolute.y, !isShaded),
  );
}

function drawClosed(box, view) {
  const { part, w, h: height } = box;
  const nodes = part ? nodesIn(part) : [];
  const colour = part && !part.parts ? view.colouring.legend[view.colouring.of[part.at]][1] : "#FFFFFF";
  const hits = nodes.filter((node) => view.hits.has(node)).length;
  const classes = [
    box.tag ? `tag ${box.tag}` : part.parts ? "fold" : `node ${part.role.split(" ")[0].toLowerCase()}`,
    colour !== "#FFFFFF" && "filled",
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
    box.lines.map((line, at) =>
      s("text", { x: w / 2, y: (box.tag ? 14 : 16) + 14 * at, class: at || box.tag ? "fact" : "title", "text-anchor": "middle" }, line),
    ),
    part?.parts && colourBar(nodes, view.colouring, w, height),
    part?.parts && hits && s("text", { class: "hits", x: w - 4, y: -3, "text-anchor": "end" }, `${hits} found`),
  );
}

// Each colour's share of the ops inside.
function colourBar(all, colouring, width, height) {
  const nodes = all.filter((node) => node.computes);
  const shares = colouring.legend.map(() => 0);
  for (const node of nodes) shares[colouring.of[node.at]] += (width - 12) / nodes.length;
  let x = 6;
  return shares.map((share, at) => {
    const colour = colouring.legend[at][1];
    const style = `fill:${colour === "#FFFFFF" ? "var(--line)" : colour}`;
    return share && s("rect", { x: (x += share) - share, y: height - 8, width: share, height: 5, style });
  });
}

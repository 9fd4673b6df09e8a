// A layered (Sugiyama) layout of boxes and edges, since the exported file cannot call Graphviz.

const ROW_GAP = 26;
const BOX_GAP = 16;
const SWEEPS = 8;
const gapBetween = (a, b) => (a.box || b.box ? BOX_GAP : BOX_GAP / 2);

// `boxes` have a `w` and an `h`, and get an `x` and a `y`. Each edge has the indices `from` < `to`,
// and gets a `path`. Returns the size of the whole.
export function layOut(boxes, edges) {
  const points = boxes.map((box) => ({ box, w: box.w, row: 0, above: [], below: [] }));
  assignRows(points, edges);
  const routes = addBends(points, edges);
  const rows = [];
  for (const point of points) (rows[point.row] ??= []).push(point);
  const filled = rows.filter(Boolean);
  reduceCrossings(filled);
  straighten(filled);
  pullInTrunks(filled, routes);

  const left = Math.min(...filled.map((row) => row[0].x - row[0].w / 2));
  let top = 0;
  for (const row of filled) {
    const bottom = top + Math.max(...row.map((point) => point.box?.h ?? 0));
    for (const point of row) {
      Object.assign(point, { x: point.x - left, top, bottom });
      // A box without inputs sits right above its consumers.
      const y = point.box && !point.above.length && point.below.length ? bottom - point.box.h : top;
      if (point.box) Object.assign(point.box, { x: point.x - point.w / 2, y });
    }
    top = bottom + ROW_GAP;
  }
  edges.forEach((edge, at) => (edge.path = pathAlong(routes[at])));
  return { w: Math.max(...filled.map((row) => row.at(-1).x + row.at(-1).w / 2)), h: top - ROW_GAP };
}

function assignRows(points, edges) {
  const targets = points.map(() => []);
  const inDegree = points.map(() => 0);
  for (const { from, to } of edges.toSorted((a, b) => a.to - b.to)) {
    points[to].row = Math.max(points[to].row, points[from].row + 1);
    targets[from].push(points[to]);
    inDegree[to] += 1;
  }
  // A box with at least as many outgoing as incoming edges moves down, which never adds to their total length.
  for (let at = points.length - 1; at >= 0; at--) {
    if (targets[at].length && targets[at].length >= inDegree[at])
      points[at].row = Math.min(...targets[at].map((target) => target.row)) - 1;
  }
}

// An edge gets a bend (a dummy node) in each row that it crosses. Edges from one box share theirs, as a trunk.
function addBends(points, edges) {
  const trunks = new Map();
  const join = (upper, lower) => (upper.below.push(lower), lower.above.push(upper), lower);
  return edges.map(({ from, to }) => {
    const trunk = trunks.get(from) ?? trunks.set(from, [points[from]]).get(from);
    const length = points[to].row - points[from].row;
    while (trunk.length < length) {
      points.push({ w: 0, row: trunk.at(-1).row + 1, above: [], below: [] });
      trunk.push(join(trunk.at(-1), points.at(-1)));
    }
    return [...trunk.slice(0, length), join(trunk[length - 1], points[to])];
  });
}

// Sorts each row by the mean place of each point's neighbours, sweeping down and up in turn.
function reduceCrossings(rows) {
  const number = (row) => row.forEach((point, at) => (point.place = (at + 0.5) / row.length));
  rows.forEach(number);
  for (let sweep = 0; sweep <= SWEEPS; sweep++) {
    const [side, order] = sweep % 2 ? ["below", rows.toReversed()] : ["above", rows];
    for (const row of order) {
      const movable = row.filter((point) => point[side].length);
      for (const point of movable) point.mean = point[side].reduce((sum, other) => sum + other.place, 0) / point[side].length;
      movable.sort((a, b) => a.mean - b.mean);
      row.forEach((point, at) => point[side].length && (row[at] = movable.shift()));
      number(row);
    }
  }
}

function straighten(rows) {
  for (const row of rows) pack(row, row.map(() => 0));
  for (let sweep = 0; sweep < 8 * SWEEPS; sweep++) {
    for (const row of sweep % 2 ? rows.toReversed() : rows) pack(row, row.map(idealX));
  }
}

// The neighbours' median, so that a chain comes out straight. Boxes line up with boxes, and bends with bends.
function idealX(point) {
  const rank = (other) => (!other.box ? 0 : other.box.tag ? 1 : 2);
  const others = [...point.above, ...point.below];
  const alike = others.filter((other) => rank(other) === rank(point));
  const xs = (alike.length ? alike : others).map((other) => other.x).sort((a, b) => a - b);
  return xs.length ? (xs[xs.length >> 1] + xs[(xs.length - 1) >> 1]) / 2 : point.x;
}

// Puts each point as near to its ideal x as the row's order and gaps allow. Points that collide move as one block.
function pack(row, idealXs) {
  const blocks = [];
  let offset = 0;
  row.forEach((point, at) => {
    const before = row[at - 1];
    if (before) offset += (before.w + point.w) / 2 + gapBetween(before, point);
    point.offset = offset;
    const weight = point.box && !point.box.tag ? 40 * point.w : point.w + 4;
    let block = { members: [point], weight, sum: (idealXs[at] - offset) * weight };
    while (blocks.length && blocks.at(-1).sum / blocks.at(-1).weight > block.sum / block.weight) {
      const last = blocks.pop();
      block = { members: [...last.members, ...block.members], weight: last.weight + block.weight, sum: last.sum + block.sum };
    }
    blocks.push(block);
  });
  for (const { members, sum, weight } of blocks) for (const point of members) point.x = sum / weight + point.offset;
}

// Bends only line up with each other, so a trunk can end up far from its boxes. Moves it back as far as there is room.
function pullInTrunks(rows, routes) {
  for (const row of rows) row.forEach((point, at) => Object.assign(point, { before: row[at - 1], after: row[at + 1] }));
  const room = (a, b) => (a && b ? Math.max(0, b.x - a.x - (a.w + b.w) / 2 - gapBetween(a, b)) : Infinity);
  const longest = new Map(routes.toSorted((a, b) => a.length - b.length).map((route) => [route[0], route]));
  const trunks = [...longest.values()].filter((route) => route.length > 2);
  const offCourse = (route) => (route[0].x + route.at(-1).x - route[1].x - route.at(-2).x) / 2;
  // The nearest go first, which makes room for those outside them.
  for (const route of trunks.sort((a, b) => Math.abs(offCourse(a)) - Math.abs(offCourse(b)))) {
    const bends = route.slice(1, -1);
    const shift = bends.reduce((by, bend) => Math.max(-room(bend.before, bend), Math.min(room(bend, bend.after), by)), offCourse(route));
    for (const bend of bends) bend.x += shift;
  }
}

function pathAlong(route) {
  const [first, last] = [route[0], route.at(-1)];
  // An edge meets a box on the side that it comes from, so that two arrows do not become one.
  const meet = (point, other) => point.x + Math.max(-0.35 * point.w, Math.min(0.35 * point.w, (other.x - point.x) * (point.w > 300 ? 1 : 0.3)));
  const xs = route.map((point) => point.x);
  xs[0] = meet(first, route[1]);
  xs[xs.length - 1] = meet(last, { x: xs.at(-2) });
  let path = `M${xs[0]},${first.box.y + first.box.h}`;
  for (let at = 1; at < route.length; at++) {
    const [from, to] = [route[at - 1].bottom, route[at].top - 5];
    path += `V${from}C${xs[at - 1]},${(from + to) / 2} ${xs[at]},${(from + to) / 2} ${xs[at]},${to}`;
  }
  return `${path}V${last.box.y}`;
}

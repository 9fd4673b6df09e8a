// The SVG that shows a graph, with panning, zooming and keyboard navigation.
import { fill, h, iconButton, refill, s } from "./dom.js";
import { isHostKey } from "./host.js";
import { drawLevel, HEADER, measure, measureLevel } from "./scene.js";

const MARGIN = 16;
const LEGIBLE = 0.9; // the scale at which the smallest text is 10 px
export const MAX_NEIGHBOURS = 80;
const DIRECTIONS = { ArrowLeft: [-1, 0], ArrowRight: [1, 0], ArrowUp: [0, -1], ArrowDown: [0, 1] };

export class Canvas {
  // `state` has the graph, its colouring, the hits, the selected node and the neighbourhood's centre and hops.
  constructor(state, onSelect) {
    this.state = state;
    this.onSelect = onSelect;
    this.boxes = [];
    this.level = { boxes: this.boxes, w: 0, h: 0 }; // the outermost layout
    this.camera = { x: 0, y: 0, scale: 1 };
    this.world = s("g");
    const marker = { id: "arrow", viewBox: "0 0 8 8", refX: 8, refY: 4, markerWidth: 7, markerHeight: 7, markerUnits: "userSpaceOnUse", orient: "auto" };
    const arrowhead = s("marker", marker, s("path", { d: "M0,0L8,4L0,8z" }));
    this.svg = s("svg", { class: "canvas", tabindex: 0, role: "application", "aria-label": "Graph" }, arrowhead, this.world);
    this.announcer = h("div", { class: "announcer", "aria-live": "polite" });
    const buttons = [iconButton("+", "Zoom in", () => this.zoom(1.25)), iconButton("−", "Zoom out", () => this.zoom(0.8)), iconButton("fit", "Fit all", () => this.fit(0))];
    this.element = h("div", { class: "surface" }, this.svg, h("div", { class: "zoom" }, buttons), this.announcer);
    fill(this.svg, { onpointerdown: this.drag.bind(this), onwheel: this.wheel.bind(this), onkeydown: this.key.bind(this) });
  }

  // Draws another graph, from its start.
  open() {
    this.cursor = undefined;
    this.draw();
    this.fit(LEGIBLE);
  }

  draw() {
    const { graph, colouring, hits, centre, hops } = this.state;
    this.level = centre ? measureLevel(graph.neighbourhood(centre, hops, MAX_NEIGHBOURS), null, false) : this.measureSides(graph);
    const handlers = { activate: (box) => this.dragged || this.activate(box), showCopy: (fold, by) => this.showCopy(fold, by) };
    refill(this.world, drawLevel(this.level, { colouring: graph.colourings[colouring], hits, boxes: (this.boxes = []), ...handlers }, 0, 0));
    this.highlight();
  }

  // Forward is left of backward, or above it if the graph first fits better that way.
  measureSides(graph) {
    const boxes = graph.sides.map((side) => measure(side, null));
    const sum = (size) => boxes.reduce((total, box) => total + box[size] + MARGIN, -MARGIN);
    const most = (size) => Math.max(0, ...boxes.map((box) => box[size]));
    const [beside, stacked] = [{ w: sum("w"), h: most("h") }, { w: most("w"), h: sum("h") }];
    graph.isStacked ??= this.scaleToFit(stacked) > this.scaleToFit(beside);
    let [x, y] = [0, 0];
    for (const box of boxes) {
      Object.assign(box, { x, y });
      if (graph.isStacked) y += box.h + MARGIN;
      else x += box.w + MARGIN;
    }
    return { boxes, edges: [], left: 0, top: 0, ...(graph.isStacked ? stacked : beside) };
  }

  scaleToFit({ w, h: tall }) {
    const { width, height } = this.svg.getBoundingClientRect();
    return Math.min(1.1, (width - 2 * MARGIN) / w, (height - 2 * MARGIN) / tall);
  }

  boxOf(part) {
    return this.boxes.find((box) => part && box.part === part);
  }

  // Highlights the selected node, or the closed fold that contains it, and the keyboard's cursor.
  highlight() {
    for (const each of this.world.querySelectorAll(".selected, .cursor")) each.classList.remove("selected", "cursor");
    let part = this.state.selected;
    while (part && !this.boxOf(part)) part = part.parent;
    const box = this.boxOf(part);
    if (box && !box.boxes) for (const each of [box.element, ...(box.touching ?? [])]) each.classList.add("selected");
    this.cursorBox()?.element.classList.add("cursor");
  }

  cursorBox() {
    return this.boxes.includes(this.cursor) ? this.cursor : (this.cursor = this.boxOf(this.cursor?.part));
  }

  activate(box) {
    this.cursor = box;
    if (box.tag) this.onSelect(box.target);
    else if (box.part.parts) {
      box.part.open = !box.part.open;
      this.redrawAround(box.part);
    } else {
      const camera = { ...this.camera };
      this.onSelect(box.part);
      this.move(camera); // a node stays under the pointer that clicked it
    }
  }

  showCopy(fold, by) {
    fold.shown = (fold.shown + by + fold.parts.length) % fold.parts.length;
    this.cursor = this.boxOf(fold);
    this.redrawAround(fold);
  }

  // Redraws so that the fold keeps its place on the screen, unless part of it would be out of view.
  redrawAround(fold) {
    const before = this.boxOf(fold);
    this.draw();
    const after = this.boxOf(fold);
    this.camera.x += (before.absolute.x + before.w / 2 - after.absolute.x - after.w / 2) * this.camera.scale;
    this.camera.y += (before.absolute.y - after.absolute.y) * this.camera.scale;
    const scale = Math.max(LEGIBLE, Math.min(Math.max(1, this.camera.scale), this.scaleToFit({ w: after.w, h: 0 })));
    if (fold.open) this.zoom(scale / this.camera.scale, this.onScreen(after));
    this.bringIntoView(after);
  }

  // The middle of a box's top edge, as a pointer event would give it.
  onScreen(box) {
    const { left, top } = this.svg.getBoundingClientRect();
    const { x, y, scale } = this.camera;
    return { clientX: left + x + (box.absolute.x + box.w / 2) * scale, clientY: top + y + box.absolute.y * scale };
  }

  // Opens the folds around a node, and zooms to it.
  show(node) {
    if (!this.boxOf(node)) {
      this.state.graph.reveal(node);
      this.draw();
    }
    const box = (this.cursor = this.boxOf(node));
    if (!box) return;
    const { width, height } = this.svg.getBoundingClientRect();
    const scale = Math.max(1, this.camera.scale);
    // As near to the middle as leaves no empty band beside a graph that is larger than the canvas.
    const shift = (middle, size, room) => {
      const spare = room - size * scale;
      return spare > 2 * MARGIN ? spare / 2 : Math.min(MARGIN, Math.max(spare - MARGIN, room / 2 - middle * scale));
    };
    this.move({ scale, x: shift(box.absolute.x + box.w / 2, this.level.w, width), y: shift(box.absolute.y + box.h / 2, this.level.h, height) });
  }

  bringIntoView(box) {
    const { width, height } = this.svg.getBoundingClientRect();
    const { x, y, scale } = this.camera;
    const within = (shift, start, size, room) => Math.max(MARGIN - start * scale, Math.min(shift, room - MARGIN - (start + size) * scale));
    this.move({ x: within(x, box.absolute.x, box.w, width), y: within(y, box.absolute.y, box.h, height) });
  }

  // Shows the whole graph, or its top left if that would take a scale below `least`.
  fit(least) {
    const scale = Math.max(least, this.scaleToFit(this.level));
    this.move({ scale, x: Math.max(MARGIN, (this.svg.getBoundingClientRect().width - this.level.w * scale) / 2), y: MARGIN });
  }

  zoom(factor, around) {
    const { width, height, left, top } = this.svg.getBoundingClientRect();
    const [px, py] = around ? [around.clientX - left, around.clientY - top] : [width / 2, height / 2];
    const { x, y, scale } = this.camera;
    const by = Math.max(0.02, Math.min(3, scale * factor)) / scale;
    this.move({ scale: scale * by, x: px - (px - x) * by, y: py - (py - y) * by });
  }

  move(change) {
    const { x, y, scale } = Object.assign(this.camera, change);
    this.world.setAttribute("transform", `translate(${x},${y}) scale(${scale})`);
  }

  drag(start) {
    const [{ x, y }, done] = [this.camera, new AbortController()];
    this.dragged = false;
    const follow = ({ clientX, clientY }) => {
      const [dx, dy] = [clientX - start.clientX, clientY - start.clientY];
      if ((this.dragged ||= Math.hypot(dx, dy) > 4)) this.move({ x: x + dx, y: y + dy });
    };
    addEventListener("pointermove", follow, { signal: done.signal });
    for (const end of ["pointerup", "pointercancel"]) addEventListener(end, () => done.abort(), { signal: done.signal });
  }

  // Until the graph has been clicked, the wheel goes on scrolling the notebook.
  wheel(event) {
    const zooms = event.ctrlKey || event.metaKey;
    if (!zooms && !this.svg.matches(":focus")) return;
    event.preventDefault();
    if (zooms) this.zoom(Math.exp(-Math.max(-30, Math.min(30, event.deltaY)) / 120), event);
    else this.move({ x: this.camera.x - event.deltaX, y: this.camera.y - event.deltaY });
  }

  key(event) {
    const box = this.cursorBox();
    const enclosing = (kind) => {
      let part = box?.part;
      while (part && !(this.boxOf(part)?.boxes && (!kind || part.kind === kind))) part = part.parent;
      return this.boxOf(part);
    };
    const showCopy = (by) => enclosing("repeat") && this.showCopy(enclosing("repeat").part, by);
    const actions = {
      Enter: () => box && this.activate(box),
      Backspace: () => enclosing() && this.activate(enclosing()),
      "+": () => this.zoom(1.25),
      "=": () => this.zoom(1.25),
      "-": () => this.zoom(0.8),
      0: () => this.fit(0),
      "[": () => showCopy(-1),
      "]": () => showCopy(1),
    };
    const direction = DIRECTIONS[event.key];
    if (isHostKey(event) || !(direction || actions[event.key])) return;
    event.preventDefault();
    if (!direction) actions[event.key]();
    else if (event.shiftKey) this.move({ x: this.camera.x - 60 * direction[0], y: this.camera.y - 60 * direction[1] });
    else this.moveCursor(box, direction);
  }

  moveCursor(from, [dx, dy]) {
    const at = (box) => [box.absolute.x + box.w / 2, box.absolute.y + (box.boxes ? HEADER : box.h) / 2];
    const cost = (box) => {
      if (!from) return box.absolute.y + box.absolute.x / 100;
      const [x, y] = at(box).map((value, axis) => value - at(from)[axis]);
      const [along, across] = [x * dx + y * dy, Math.abs(x * dy + y * dx)];
      return along > 1 ? along + across * (dx ? 4 : 0.4) : Infinity;
    };
    const next = this.boxes.reduce((best, box) => (cost(box) < (best ? cost(best) : Infinity) ? box : best), null);
    if (!next) return;
    this.cursor = next;
    this.announcer.textContent = next.title ?? next.lines.join(", ");
    this.highlight();
    this.bringIntoView({ ...next, h: next.boxes ? HEADER : next.h });
  }
}

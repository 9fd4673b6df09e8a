// The canvas of the Step tab: lanes of bars above the memory levels, on one time axis that zooms and pans.
import { byteSize, duration, fill, h, shorten } from "./dom.js";
import { isHostKey } from "./host.js";

const [LEFT, RIGHT, TOP, LANE, BAR, MEMORY, AXIS] = [124, 12, 6, 26, 20, 170, 22];
const THIN = 3; // bars of fewer pixels are blended into columns

// The index of the last item whose time is at or before `time`, or -1.
function lastAt(items, time, timeOf = (item) => item) {
  let [low, high] = [0, items.length];
  while (low < high) {
    const middle = (low + high) >> 1;
    if (timeOf(items[middle]) <= time) low = middle + 1;
    else high = middle;
  }
  return low - 1;
}

const tooltip = (bar) => (bar ? [bar.name, bar.module, duration(bar.end - bar.start)].filter(Boolean).join("\n") : "");

export class Timeline {
  constructor(step, { onMove, onSelect, onOpen }) {
    this.step = step;
    this.onMove = onMove;
    this.onSelect = onSelect;
    this.onOpen = onOpen;
    this.start = 0; // of the part in view
    this.length = step.end;
    this.width = 0;
    this.selected = null; // a bar, or a moment: an object with only a start
    this.matches = null; // if set, the spans that fail this test are dimmed
    this.totals = step.times.map((_, at) => step.levels.reduce((sum, [, , level]) => sum + level[at], 0));
    this.memoryTop = TOP + step.lanes.length * LANE;
    this.bottom = this.memoryTop + (step.times.length ? MEMORY : 0);
    this.canvas = h("canvas", { class: "timeline", tabindex: 0, role: "application", "aria-label": "Timeline", style: `height:${this.bottom + AXIS}px` });
    const hover = (event) => (this.canvas.title = tooltip(this.barAt(event)));
    const onclick = (event) => this.dragged || this.select(this.barAt(event) ?? (event.offsetY > this.memoryTop && event.offsetX >= LEFT ? { start: this.timeAt(event.offsetX) } : null));
    fill(this.canvas, { onclick, onpointermove: hover, onpointerdown: this.drag.bind(this), onwheel: this.wheel.bind(this), onkeydown: this.key.bind(this) });
    new ResizeObserver(() => this.draw()).observe(this.canvas);
  }

  x(time) {
    return LEFT + ((time - this.start) / this.length) * this.width;
  }

  timeAt(x) {
    return this.start + ((x - LEFT) / this.width) * this.length;
  }

  // The bytes of each role at a time.
  memoryAt(time) {
    const at = lastAt(this.step.times, time);
    return this.step.levels.map(([role, colour, level]) => [role, colour, level[at] ?? 0]);
  }

  nearest(lane, time) {
    const at = Math.max(0, lastAt(lane.bars, time, (bar) => bar.start));
    const [before, after] = lane.bars.slice(at, at + 2);
    return after && after.start - time < time - before.end ? after : before;
  }

  barAt({ offsetX, offsetY }) {
    const lane = offsetX >= LEFT && this.step.lanes[Math.floor((offsetY - TOP) / LANE)];
    const bar = lane && this.nearest(lane, this.timeAt(offsetX));
    return bar && this.x(bar.start) - THIN <= offsetX && offsetX <= this.x(bar.end) + THIN ? bar : null;
  }

  select(bar) {
    this.selected = bar;
    const isHidden = bar && ((bar.end ?? bar.start) < this.start || bar.start > this.start + this.length);
    this.move(isHidden ? bar.start - this.length / 2 : this.start);
    this.onSelect(bar);
  }

  move(start, length = this.length) {
    [this.start, this.length] = [Math.max(0, Math.min(start, this.step.end - length)), length];
    this.draw();
    this.onMove();
  }

  zoom(factor, around = this.selected?.start ?? this.start + this.length / 2) {
    const length = Math.min(this.step.end, Math.max(this.step.isEstimate ? 4 : 1e-6, this.length / factor));
    this.move(around - ((around - this.start) * length) / this.length, length);
  }

  drag(down) {
    const [start, done] = [this.start, new AbortController()];
    this.dragged = false;
    const follow = ({ clientX }) => (this.dragged ||= Math.abs(clientX - down.clientX) > 4) && this.move(start - ((clientX - down.clientX) / this.width) * this.length);
    addEventListener("pointermove", follow, { signal: done.signal });
    for (const end of ["pointerup", "pointercancel"]) addEventListener(end, () => done.abort(), { signal: done.signal });
  }

  // The plain wheel goes on scrolling, to the tables below.
  wheel(event) {
    if (event.ctrlKey || event.metaKey) this.zoom(Math.exp(-Math.max(-50, Math.min(50, event.deltaY)) / 100), this.timeAt(event.offsetX));
    else if (Math.abs(event.deltaX) > Math.abs(event.deltaY)) this.move(this.start + (event.deltaX / this.width) * this.length);
    else return;
    event.preventDefault();
  }

  key(event) {
    const { lanes, times, peak, end } = this.step;
    const { lane, start = this.start } = this.selected ?? {};
    const along = (by) => {
      if (event.shiftKey) this.move(this.start + (by * this.length) / 5);
      else if (lane) this.select(lane.bars[lane.bars.indexOf(this.selected) + by] ?? this.selected);
      else if (lanes.length) across(0);
      else this.select({ start: times[lastAt(times, start) + by] ?? start });
    };
    const across = (by) => {
      const next = lane ? lanes[lanes.indexOf(lane) + by] : lanes.find((each) => each.kind === "span");
      if (next) this.select(this.nearest(next, start));
    };
    const action = {
      ArrowLeft: () => along(-1),
      ArrowRight: () => along(1),
      ArrowUp: () => across(-1),
      ArrowDown: () => across(1),
      Enter: () => this.onOpen(this.selected),
      Escape: () => ((this.matches = null), this.select(null)),
      p: () => this.select({ start: peak[0] }),
      "+": () => this.zoom(2),
      "=": () => this.zoom(2),
      "-": () => this.zoom(0.5),
      0: () => this.move(0, end),
    }[event.key];
    if (!action || isHostKey(event)) return;
    event.preventDefault();
    action();
  }

  draw() {
    const { clientWidth, clientHeight } = this.canvas;
    if ((this.width = clientWidth - LEFT - RIGHT) <= 0) return;
    Object.assign(this.canvas, { width: clientWidth * devicePixelRatio, height: clientHeight * devicePixelRatio });
    const [pen, style] = [this.canvas.getContext("2d"), getComputedStyle(this.canvas)];
    const [ink, muted, fold, line] = ["ink", "muted", "fold", "line"].map((name) => style.getPropertyValue(`--${name}`));
    const box = (colour, x, y, w, height, globalAlpha = 1) => Object.assign(pen, { fillStyle: colour, globalAlpha }).fillRect(x, y, w, height);
    const write = (text, x, y, textAlign, fillStyle = muted) => Object.assign(pen, { fillStyle, textAlign, globalAlpha: 1 }).fillText(text, x, y);
    Object.assign(pen, { font: "11px system-ui, sans-serif", textBaseline: "middle" }).scale(devicePixelRatio, devicePixelRatio);
    const tools = { box, write, ink, fills: { layer: fold, gap: line } };
    this.step.lanes.forEach((lane, row) => this.drawLane(lane, TOP + row * LANE, tools));
    if (this.step.times.length) this.drawMemory(tools);
    box(muted, LEFT, this.bottom, this.width, 1);
    const least = Math.max(+this.step.isEstimate, (this.length * 90) / this.width);
    const gap = [1, 2, 5, 10].map((each) => each * 10 ** Math.floor(Math.log10(least))).find((each) => each >= least) ?? least;
    for (let at = Math.ceil(this.start / gap); this.x(at * gap) < clientWidth - 40; at++) {
      box(muted, this.x(at * gap), this.bottom, 1, 4);
      write(this.step.isEstimate ? `${at * gap}` : `${+(at * gap * 1e3).toPrecision(9)} ms`, this.x(at * gap), this.bottom + 13, "center");
    }
    const { lane, start, end = start } = this.selected ?? {};
    const [from, to] = [Math.max(LEFT, this.x(start)), Math.min(LEFT + this.width, this.x(end))];
    if (!(from <= to)) return;
    box(ink, from, this.memoryTop, 1, this.bottom - this.memoryTop);
    if (lane) Object.assign(pen, { strokeStyle: ink, lineWidth: 2 }).strokeRect(from - 1, TOP + this.step.lanes.indexOf(lane) * LANE - 1, to - from + 2, BAR + 2);
  }

  drawLane({ name, kind, bars }, y, { box, write, ink, fills }) {
    write(shorten(name, 20), LEFT - 6, y + BAR / 2, "right");
    const columns = new Map(); // for each pixel: how much of it thin bars cover, and the colour of the last
    for (const bar of bars) {
      const [from, to] = [Math.max(LEFT, this.x(bar.start)), Math.min(LEFT + this.width, this.x(bar.end))];
      if (from > to) continue;
      const colour = fills[kind] ?? this.step.fills[bar.phase];
      const alpha = kind === "span" && this.matches && !this.matches(bar) ? 0.15 : 1;
      if (to - from >= THIN) box(colour, from, y, to - from - (to - from > 6 ? 1 : 0), BAR, alpha);
      else for (let x = Math.floor(from); x < to; x++) columns.set(x, [(columns.get(x)?.[0] ?? 0) + alpha * (Math.min(to, x + 1) - Math.max(from, x)), colour]);
      const letters = Math.floor((to - from - 4) / 6.5);
      const text = kind === "layer" && bar.name.length > letters ? bar.name.split(".").at(-1) : bar.name;
      if (letters < Math.min(8, text.length)) continue;
      write(text.length > letters ? `${text.slice(0, letters - 1)}…` : text, (from + to) / 2, y + BAR / 2, "center", fills[kind] || alpha < 1 ? ink : "#111111");
    }
    for (const [x, [covered, colour]] of columns) box(colour, x, y, 1, BAR, Math.min(1, 0.1 + covered));
  }

  drawMemory({ box, write, ink }) {
    const { times, levels } = this.step;
    const limit = this.step.limit <= 2 * this.step.peak[1] && this.step.limit; // a far one would flatten the rest
    const [when, peak] = this.step.peak;
    const scale = (MEMORY - 22) / (Math.max(peak, limit) || 1);
    for (let x = LEFT; x < LEFT + this.width; x++) {
      // Each column shows its highest level, so that no peak is lost.
      let highest = lastAt(times, this.timeAt(x));
      for (let at = lastAt(times, this.timeAt(x + 1)), first = highest; at > first; at--) if (this.totals[at] > (this.totals[highest] ?? 0)) highest = at;
      let y = this.bottom;
      if (highest >= 0) for (const [, colour, level] of levels) box(colour, x, (y -= level[highest] * scale), 1, level[highest] * scale);
    }
    for (const bytes of [peak / 2, peak]) write(`${bytes === peak ? "peak " : ""}${byteSize(bytes)}`, LEFT - 6, this.bottom - bytes * scale, "right");
    for (let x = LEFT; limit && x < LEFT + this.width; x += 10) box(ink, x, this.bottom - limit * scale, 5, 1);
    if (limit) write(`limit ${byteSize(limit)}`, when > this.step.end / 2 ? LEFT + 4 : LEFT + this.width, this.bottom - limit * scale - 8, when > this.step.end / 2 ? "left" : "right", ink);
    if (when >= this.start && when <= this.start + this.length) write("▼", this.x(when), this.bottom - peak * scale - 6, "center", ink);
  }
}

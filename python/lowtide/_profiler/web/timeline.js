// The stacked chart. Each column of pixels shows its highest moment, so no zoom hides a peak.

const MARGIN = { left: 66, right: 10, top: 26, bottom: 50 };
const MIN_SPAN = 8;
const DRAG_PIXELS = 5;
// From the top down. What lasts is at the bottom, so that the rest stands on a level base.
const STACK_ORDER = ["temporaries", "activations", "gradients", "other", "optimizer state", "weights"];

class Timeline {
  constructor(canvas, profile, onSelect) {
    Object.assign(this, { canvas, profile, onSelect, position: profile.peak, drag: null });
    [this.first, this.last] = [0, profile.events];
    this.axis = profile.activityAxis();
    canvas.setAttribute("aria-valuemax", profile.events);
    canvas.addEventListener("keydown", (event) => this.press(event));
    canvas.addEventListener("wheel", (event) => this.wheel(event), { passive: false });
    canvas.addEventListener("dblclick", () => this.showAll());
    canvas.addEventListener("pointerdown", (event) => {
      if (event.button !== 0) return;
      canvas.setPointerCapture(event.pointerId);
      this.drag = [event.offsetX, event.offsetX];
    });
    canvas.addEventListener("pointermove", (event) => {
      if (!this.drag) return;
      this.drag[1] = event.offsetX;
      this.draw();
    });
    canvas.addEventListener("pointerup", () => this.release());
    canvas.addEventListener("pointercancel", () => { this.drag = null; this.draw(); });
    new ResizeObserver(() => this.view(this.first, this.last)).observe(canvas);
    this.view(this.first, this.last);
  }

  get width() { return Math.max(this.canvas.clientWidth - MARGIN.left - MARGIN.right, 1); }
  get span() { return this.axis[this.last + 1] - this.axis[this.first]; }
  x(position) { return MARGIN.left + (this.axis[position] - this.axis[this.first]) / this.span * this.width; }
  middle(position) { return (this.x(position) + this.x(position + 1)) / 2; }

  // The position under a point, which may lie beyond the view.
  positionAt(x) {
    const wanted = this.axis[this.first] + (x - MARGIN.left) / this.width * this.span;
    let [low, high] = [0, this.profile.events];
    while (low < high) {
      const probe = (low + high + 1) >> 1;
      if (this.axis[probe] <= wanted) low = probe;
      else high = probe - 1;
    }
    return low;
  }

  shownAt(x) { return Math.min(Math.max(this.positionAt(x), this.first), this.last); }

  setAxis(axis) {
    this.axis = axis;
    this.view(this.first, this.last);
  }

  view(first, last) {
    const { profile } = this;
    const length = Math.min(Math.max(last - first, MIN_SPAN), profile.events);
    this.first = Math.min(Math.max(first, 0), profile.events - length);
    this.last = this.first + length;
    // A position that spans pixels gets a column to itself.
    const edges = new Set([this.first]);
    for (let x = 0; x <= this.width; x += 1 / devicePixelRatio) {
      const position = this.shownAt(MARGIN.left + x);
      edges.add(position).add(position + 1);
    }
    this.edges = [...edges.add(this.last + 1)];
    this.columns = this.edges.slice(1).map((edge, i) => profile.highest(this.edges[i], edge - 1));
    this.stacks = profile.stacks(this.columns);
    Object.assign(this.canvas.dataset, { first: this.first, last: this.last });
    this.draw();
  }

  showAll() { this.view(0, this.profile.events); }

  zoom(factor, about = this.middle(this.position)) {
    const fixed = Math.min(Math.max(about, MARGIN.left), MARGIN.left + this.width);
    const [first, last] = [MARGIN.left, MARGIN.left + this.width].map((x) =>
      this.positionAt(fixed + (x - fixed) * factor));
    this.view(first, Math.min(last, factor < 1 ? this.last : Infinity));
  }

  // By that many pixels, and at least one position.
  move(pixels) {
    const target = this.positionAt(this.x(this.position) + pixels);
    this.select(pixels < 0 ? Math.min(target, this.position - 1) : Math.max(target, this.position + 1));
  }

  select(position) {
    this.position = Math.min(Math.max(position, 0), this.profile.events);
    const shift = Math.min(this.position - this.first, 0) + Math.max(this.position - this.last, 0);
    if (shift !== 0) this.view(this.first + shift, this.last + shift);
    this.draw();
    this.onSelect(this.position);
  }

  press(event) {
    if (event.ctrlKey || event.metaKey || event.altKey) return;
    const step = event.shiftKey ? 25 : 0.5;
    const action = {
      ArrowLeft: () => this.move(-step),
      ArrowRight: () => this.move(step),
      Home: () => this.select(0),
      End: () => this.select(this.profile.events),
      p: () => this.select(this.profile.peak),
      "+": () => this.zoom(0.5),
      "=": () => this.zoom(0.5),
      "-": () => this.zoom(2),
      0: () => this.showAll(),
    }[event.key === "P" ? "p" : event.key];
    if (!action) return;
    event.preventDefault();
    action();
  }

  // A pinch comes as a wheel with Ctrl. A plain wheel is left to scroll the page.
  wheel(event) {
    if (event.ctrlKey || event.metaKey) {
      this.zoom(event.deltaY > 0 ? 1.25 : 0.8, event.offsetX);
    } else if (Math.abs(event.deltaX) > Math.abs(event.deltaY)) {
      const shift = this.positionAt(MARGIN.left + event.deltaX) - this.first || Math.sign(event.deltaX);
      this.view(this.first + shift, this.last + shift);
    } else {
      return;
    }
    event.preventDefault();
  }

  release() {
    if (!this.drag) return;
    const [from, to] = this.drag.sort((a, b) => a - b);
    this.drag = null;
    if (to - from >= DRAG_PIXELS) this.view(this.shownAt(from), this.shownAt(to));
    else this.select(this.profile.highest(this.shownAt(from), this.shownAt(from + 1)));
  }

  draw() {
    const { canvas, profile } = this;
    canvas.width = canvas.clientWidth * devicePixelRatio;
    canvas.height = canvas.clientHeight * devicePixelRatio;
    const pen = canvas.getContext("2d");
    const style = getComputedStyle(canvas);
    const reserved = this.columns.map((position) => profile.reservedAt(position) ?? 0);
    const top = Math.max(...this.columns.map((position) => profile.level[position]), ...reserved, 4);
    const floor = canvas.clientHeight - MARGIN.bottom;
    const scene = {
      pen, floor,
      color: (name) => style.getPropertyValue(colorVariable(name)),
      font: (weight) => `${weight} 12.5px ${style.fontFamily}`,
      y: (bytes) => floor - bytes / top * (floor - MARGIN.top),
    };
    pen.scale(devicePixelRatio, devicePixelRatio);
    pen.font = scene.font(400);
    pen.textBaseline = "middle";
    this.drawAxes(scene, top);
    this.drawStacks(scene);
    if (profile.reserved.length) this.drawReserved(scene, reserved);
    this.drawPhases(scene);
    this.drawMarks(scene);
  }

  drawAxes({ pen, color, y, floor }, top) {
    const [unit, size] = unitFor(top / 2);
    pen.textAlign = "right";
    for (const tick of ticks(0, top / size, 6).filter((tick) => tick * size <= top)) {
      pen.fillStyle = color("line");
      pen.fillRect(MARGIN.left, Math.round(y(tick * size)), this.width, 1);
      pen.fillStyle = color("quiet");
      pen.fillText(tick ? `${tick} ${unit}` : "0", MARGIN.left - 8, y(tick * size));
    }
    const inner = this.width < 480 ? [[0.5]] : [[0.25], [0.5], [0.75]];
    for (const [share, align] of [[0, "left"], ...inner, [1, "right"]]) {
      const x = MARGIN.left + share * this.width;
      pen.textAlign = align ?? "center";
      pen.fillText(formatSeconds(this.profile.secondsAt(this.shownAt(x))), x, floor + 40);
    }
  }

  trace(pen, heights) {
    heights.forEach((height, i) => {
      pen.lineTo(this.x(this.edges[i]), height);
      pen.lineTo(this.x(this.edges[i + 1]), height);
    });
  }

  drawStacks({ pen, color, y, floor }) {
    const sums = this.columns.map((position) => this.profile.level[position]);
    for (const name of STACK_ORDER) {
      const category = this.profile.categories.indexOf(name);
      if (this.stacks.every((stack) => stack[category] === 0)) continue;
      pen.beginPath();
      pen.moveTo(MARGIN.left, floor);
      this.trace(pen, sums.map((sum) => Math.round(y(sum) * devicePixelRatio) / devicePixelRatio));
      pen.lineTo(MARGIN.left + this.width, floor);
      pen.fillStyle = color(name);
      pen.fill();
      this.stacks.forEach((stack, i) => { sums[i] -= stack[category]; });
    }
  }

  drawReserved({ pen, color, y }, reserved) {
    pen.beginPath();
    this.trace(pen, reserved.map(y));
    pen.strokeStyle = pen.fillStyle = color("quiet");
    pen.setLineDash([5, 4]);
    pen.stroke();
    pen.setLineDash([]);
    pen.textAlign = "right";
    pen.fillText("reserved", MARGIN.left + this.width, y(reserved.at(-1)) + 11);
  }

  // Recomputation comes in bursts within backward, so it is a stripe under backward's band.
  drawPhases({ pen, color, floor }) {
    const names = this.columns.map((position) => this.profile.phases[this.profile.phase[position]]);
    const runsOf = (keys) => keys.flatMap((key, i) => {
      if (!key || key === keys[i - 1]) return [];
      let next = i + 1;
      while (keys[next] === key) next++;
      return [[key, this.x(this.edges[i]), this.x(this.edges[next]) - this.x(this.edges[i])]];
    });
    const bands = runsOf(names.map((name) => (name === "recompute" ? "backward" : name)));
    pen.textAlign = "center";
    for (const [name, x, width] of bands) {
      pen.fillStyle = color(name);
      pen.fillRect(x, floor + 4, Math.max(width - 1, 1), 22);
      const label = name === "backward" && names.includes("recompute") ? "backward (red: recompute)" : name;
      const fitting = [label, name].find((text) => pen.measureText(text).width + 6 < width);
      pen.fillStyle = color("ink");
      if (fitting) pen.fillText(fitting, x + width / 2, floor + 15);
    }
    pen.fillStyle = color("recompute");
    for (const [name, x, width] of runsOf(names)) {
      if (name === "recompute") pen.fillRect(x, floor + 24, Math.max(width, 1), 4);
    }
  }

  drawMarks(scene) {
    const { pen, color, y, floor } = scene;
    const { profile } = this;
    const shade = (from, to, name, alpha) => {
      const [left, right] = [from, to].map((x) => Math.min(Math.max(x, MARGIN.left), MARGIN.left + this.width));
      pen.globalAlpha = alpha;
      pen.fillStyle = color(name);
      pen.fillRect(left, MARGIN.top, right - left, floor - MARGIN.top);
      pen.globalAlpha = 1;
    };
    for (const [first, last] of profile.gaps) {
      shade(this.x(first + 1) - 3, this.x(last) + 3, "quiet", 0.55);
    }
    if (this.drag) shade(...this.drag, "accent", 0.2);
    const isShown = (position) => this.first <= position && position <= this.last;
    if (isShown(this.position)) {
      pen.beginPath();
      pen.moveTo(this.middle(this.position), floor);
      pen.lineTo(this.middle(this.position), y(profile.level[this.position]));
      pen.strokeStyle = color("ink");
      pen.setLineDash([3, 3]);
      pen.stroke();
    }
    const failed = profile.failure?.position;
    const crowded = failed != null && Math.abs(this.x(failed) - this.x(profile.peak)) < 160;
    if (isShown(profile.peak) && !crowded) this.drawLabel(scene, profile.peak, "Peak", "ink");
    if (failed != null && isShown(failed)) this.drawLabel(scene, failed, "Out of memory at", "alarm");
  }

  drawLabel({ pen, color, font, y }, position, words, ink) {
    const [x, level] = [this.middle(position), this.profile.level[position]];
    const text = `${words} ${formatBytes(level)}`;
    pen.fillStyle = color(ink);
    pen.beginPath();
    pen.arc(x, y(level), 3.5, 0, 2 * Math.PI);
    pen.fill();
    pen.font = font(600);
    pen.textAlign = "center";
    const half = pen.measureText(text).width / 2;
    pen.fillText(text, Math.min(Math.max(x, MARGIN.left + half), MARGIN.left + this.width - half), y(level) - 14);
  }
}

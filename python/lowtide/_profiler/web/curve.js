// The predicted time of the fastest plan for each budget, with the profiled plan marked.

function drawCurve(svg, curve, plan) {
  const shape = (tag, attributes, ...children) =>
    filled(document.createElementNS(svg.namespaceURI, tag), attributes, children);
  const box = { left: 56, right: 420, top: 14, bottom: 206 };
  const chosen = [plan.predicted_peak_bytes, plan.predicted_seconds];
  const [sizes, times] = [0, 1].map((axis) => [...curve, chosen].map((point) => point[axis]));
  const [unit, size] = unitFor(Math.max(...sizes));
  const xTicks = ticks(Math.min(...sizes) / size, Math.max(...sizes) / size, 6);
  const yTicks = ticks(Math.min(...times) * 1e3, Math.max(...times) * 1e3, 5);
  const scale = (values, from, to) => (value) =>
    from + (to - from) * (value - values[0]) / (values.at(-1) - values[0]);
  const x = scale(xTicks, box.left, box.right);
  const y = scale(yTicks, box.bottom, box.top);
  const place = ([bytes, seconds]) => ({ cx: x(bytes / size), cy: y(seconds * 1e3) });
  const describe = ([bytes, seconds]) => `${formatBytes(bytes)}: ${formatSeconds(seconds)}`;
  const mark = place(chosen);
  const isOnRight = mark.cx > box.right - 70;

  svg.setAttribute("aria-label", `Predicted step time by budget. ${curve.map(describe).join("; ")}`);
  svg.append(
    ...yTicks.flatMap((tick) => [
      shape("line", { class: "grid", x1: box.left, x2: box.right, y1: y(tick), y2: y(tick) }),
      shape("text", { x: box.left - 8, y: y(tick) + 4, "text-anchor": "end" }, tick),
    ]),
    ...xTicks.map((tick) => shape("text", { x: x(tick), y: box.bottom + 18, "text-anchor": "middle" }, tick)),
    shape("text", { x: (box.left + box.right) / 2, y: box.bottom + 38, "text-anchor": "middle" },
      `step memory (${unit})`),
    shape("text", { transform: `translate(11 ${(box.top + box.bottom) / 2}) rotate(-90)`, "text-anchor": "middle" },
      "predicted step time (ms)"),
    shape("polyline", { class: "line", points: curve.map(place).map(({ cx, cy }) => `${cx},${cy}`).join(" ") }),
    ...curve.map((point) =>
      shape("circle", { class: "point", r: 3.5, ...place(point) }, shape("title", {}, describe(point)))),
    shape("circle", { class: "chosen", r: 5.5, ...mark }, shape("title", {}, describe(chosen))),
    shape("text", {
      class: "label", x: mark.cx + (isOnRight ? 4 : 10), y: Math.max(mark.cy - 10, 10),
      "text-anchor": isOnRight ? "end" : "start",
    }, "this plan"),
  );
}

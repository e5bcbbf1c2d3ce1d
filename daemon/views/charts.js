// Drawing. Names come from users. They reach the page only as text nodes, never as markup.
const COLOURS = ["#2f7ed8", "#e8810c", "#2ca05a", "#b55bc9", "#1fa8b5", "#a3822b", "#e0608a", "#7a869a"];
const SHAPES = new Set(["svg", "path", "rect", "line", "text", "g"]);
const tip = document.getElementById("tip");

function make(tag, attributes = {}, ...children) {
  const node = SHAPES.has(tag) ? document.createElementNS("http://www.w3.org/2000/svg", tag) : document.createElement(tag);
  for (const [key, value] of Object.entries(attributes)) {
    if (key.startsWith("on")) node[key] = value;
    else node.setAttribute(key, value);
  }
  node.append(...children.flat().filter((child) => child != null && child !== false));
  return node;
}

function number(value, digits = 3) {
  const size = Math.abs(value);
  return size !== 0 && (size < 1e-3 || size >= 1e5) ? (+value.toPrecision(digits)).toExponential() : String(+value.toPrecision(digits));
}

// Without what PEFT adds to every name.
function readable(name) {
  return name.replace(/^(base_model\.model\.)+/, "").replace(/\.(base_layer|default)(?=\.|$)/g, "");
}

function nearest(points, x) {
  return points.reduce((best, point) => (Math.abs(point.x - x) < Math.abs(best.x - x) ? point : best), points[0]);
}

// Multiples of 1, 2 or 5 times a power of ten.
function roundTicks(low, high, count, smallest = 0) {
  const rough = Math.max((high - low) / count, smallest), power = 10 ** Math.floor(Math.log10(rough));
  const gap = power * [1, 2, 5, 10].find((factor) => power * factor >= rough);
  const first = Math.ceil(low / gap - 1e-9);
  return Array.from({ length: Math.min(Math.floor(high / gap + 1e-9) - first + 1, 20) }, (_, i) => (first + i) * gap);
}

// `frame` has what all charts share: `from`, `to`, `marks`, `dragging`, and `zoom(from, to)`.
// `describe(value on the axis, y)` gives the tip. Returns the picture, and its scale.
function picture(frame, { width, height, left, right, bottom, label, describe, click }) {
  const svg = make("svg", { viewBox: `0 0 ${width} ${height}`, role: "img", "aria-label": label });
  const x = (value) => left + ((Math.min(Math.max(value, frame.from), frame.to) - frame.from) / (frame.to - frame.from)) * (right - left);
  const place = (event) => {
    const box = svg.getBoundingClientRect(), unit = width / box.width;
    const share = Math.min(Math.max(((event.clientX - box.left) * unit - left) / (right - left), 0), 1);
    return [frame.from + share * (frame.to - frame.from), (event.clientY - box.top) * unit];
  };
  for (const tick of roundTicks(frame.from, frame.to, width / 90, 1)) {
    svg.append(make("text", { class: "step", x: x(tick), y: bottom + 15, "text-anchor": "middle" }, tick.toLocaleString("en")));
  }
  const band = make("rect", { class: "band", y: 0, height: bottom, width: 0 });
  svg.append(band);
  let start = null;
  const end = () => {
    start = null;
    frame.dragging = false;
    band.setAttribute("width", 0);
  };
  svg.onpointerdown = (event) => {
    [start] = place(event);
    frame.dragging = true;
    svg.setPointerCapture(event.pointerId);
  };
  svg.onpointermove = (event) => {
    const [value, y] = place(event);
    if (start !== null) {
      band.setAttribute("x", Math.min(x(start), x(value)));
      band.setAttribute("width", Math.abs(x(value) - x(start)));
    }
    tip.textContent = describe(value, y);
    tip.hidden = !tip.textContent;
    tip.style.left = `${Math.min(event.clientX + 12, innerWidth - 300)}px`;
    tip.style.top = `${event.clientY + 14}px`;
  };
  svg.onpointerup = (event) => {
    const [value, y] = place(event), began = start;
    end();
    if (began === null) return;
    if (Math.abs(x(value) - x(began)) > 4) frame.zoom(Math.floor(Math.min(began, value)), Math.ceil(Math.max(began, value)));
    else click?.(y);
  };
  svg.onpointercancel = end;
  svg.onpointerleave = () => (tip.hidden = true);
  return { svg, x };
}

function legendOf(entries) {
  return make("div", { class: "legend dim" }, entries.map(({ name, colour }) => make("span", {}, make("i", { style: `background:${colour}` }), readable(name))));
}

// Each line has a name, and points with `x` and a `value`: a number, [low, mean, high], "NaN", or none.
// Of many lines, those that end highest get a colour. Returns nothing if there is no value to show.
function chart(frame, title, lines) {
  const [width, height, left, right, top, bottom] = [540, 190, 52, 515, 8, 168];
  const middle = (value) => (Array.isArray(value) ? value[1] : value);
  lines = lines.map((line) => ({ ...line, points: line.points.filter(({ x }) => x >= frame.from && x <= frame.to) })).filter(({ points }) => points.length > 0);
  let [low, high, least] = [Infinity, -Infinity, Infinity];
  for (const value of lines.flatMap(({ points }) => points.flatMap((point) => point.value))) {
    if (typeof value === "number") [low, high, least] = [Math.min(low, value), Math.max(high, value), value > 0 ? Math.min(least, value) : least];
  }
  if (low > high) return null;
  const logarithmic = low > 0 && high > 20 * least, warp = logarithmic ? Math.log10 : (value) => value;
  const margin = Math.abs(low) / 10 || 1;
  [low, high] = low === high ? [low - margin, high + margin] : [warp(low), warp(high)];
  const y = (value) => +(bottom - ((warp(value) - low) / (high - low)) * (bottom - top)).toFixed(1);
  const last = ({ points }) => middle(points.findLast(({ value }) => typeof middle(value) === "number")?.value) ?? -Infinity;
  const named = lines.length <= COLOURS.length ? lines : [...lines].sort((a, b) => last(b) - last(a)).slice(0, 5);
  named.forEach((line, i) => (line.colour = COLOURS[i]));
  const describe = (at, height) => {
    const off = ({ point }) => (typeof middle(point.value) === "number" ? Math.abs(y(middle(point.value)) - height) : 1e9);
    const [{ name, point }] = lines.map(({ name, points }) => ({ name, point: nearest(points, at) })).sort((a, b) => off(a) - off(b));
    const value = middle(point.value);
    return `${lines.length > 1 ? `${readable(name)}, ` : ""}step ${point.step}: ${typeof value === "number" ? number(value, 4) : "no finite value"}`;
  };
  const { svg, x } = picture(frame, { width, height, left, right, bottom, label: title, describe });
  const decades = high - low > 2.5 ? roundTicks(low, high, 5, 1).map((power) => 10 ** power) : roundTicks(low - 1, high, 9, 1).flatMap((power) => [10 ** power, 3 * 10 ** power]);
  for (const tick of logarithmic ? decades.filter((value) => warp(value) >= low && warp(value) <= high) : roundTicks(low, high, 5)) {
    svg.append(make("line", { x1: left, x2: right, y1: y(tick), y2: y(tick), stroke: "var(--rule)" }),
      make("text", { class: "level", x: left - 5, y: y(tick) + 4, "text-anchor": "end" }, number(tick, 6)));
  }
  for (const { from, to, severity } of frame.marks.filter((mark) => mark.to >= frame.from && mark.from <= frame.to)) {
    const span = Math.max(x(to) - x(from), 2.5);
    svg.append(make("rect", { class: `mark ${severity}`, x: x(from) - 1, y: top, width: span, height: bottom - top, fill: "var(--tone)", opacity: span > 20 ? 0.16 : 0.5 }));
  }
  for (const { points, colour } of [...lines.filter((line) => !line.colour), ...named]) {
    let line = "", ranges = "", joined = false;
    for (const { x: at, value } of points) {
      const across = x(at).toFixed(1), finite = typeof middle(value) === "number";
      if (finite) line += `${joined ? "L" : "M"}${across} ${y(middle(value))}h0.01`;
      if (Array.isArray(value)) ranges += `M${across} ${y(value[0])}V${y(value[2])}`;
      joined = finite;
    }
    svg.append(make("path", { d: ranges, stroke: colour ?? "none", opacity: 0.3 }),
      make("path", { class: "line", d: line, stroke: colour ?? "var(--dim)", opacity: colour ? 1 : 0.3, fill: "none", "stroke-width": points.length > 1 ? 1.4 : 4, "stroke-linecap": "round" }));
  }
  const more = lines.length > named.length ? [{ name: `${lines.length - named.length} more`, colour: "var(--rule)" }] : [];
  return make("section", {}, make("h2", {}, title, logarithmic && make("span", { class: "dim" }, " (log scale)")), svg, lines[0].name && legendOf([...named, ...more]));
}

function heatColour(norm, usual) {
  if (norm === "NaN") return "#7b1fa2";
  const shift = norm === 0 ? -1 : Math.max(-1, Math.min(1, Math.log10(norm / usual)));
  return `rgba(${shift > 0 ? "226,74,38" : "47,126,216"},${(0.06 + 0.94 * Math.abs(shift)).toFixed(1)})`;
}

// A row for each of `layers`, which are lines as for a chart. A click calls `open(name)`.
function heatMap(frame, layers, opened, open) {
  const row = Math.max(11, Math.min(18, 300 / layers.length)), [left, right, bottom] = [190, 1095, row * layers.length];
  const layerAt = (y) => layers[Math.floor(y / row)];
  const describe = (at, y) => {
    const point = layerAt(y) && nearest(layerAt(y).points, at);
    return point?.value == null ? "" : `${readable(layerAt(y).name)}, step ${point.step}: ${point.value === "NaN" ? "not finite" : number(point.value)}`;
  };
  const { svg, x } = picture(frame, { width: 1120, height: bottom + 22, left, right, bottom, label: "Gradient norm by layer", describe, click: (y) => layerAt(y) && open(layerAt(y).name) });
  svg.id = "heat";
  svg.setAttribute("shape-rendering", "crispEdges");
  layers.forEach(({ name, points }, i) => {
    const sorted = points.map(({ value }) => value).filter((norm) => norm > 0).sort((a, b) => a - b), usual = sorted[sorted.length >> 1];
    const short = readable(name), cells = new Map();
    svg.append(make("text", { class: `layer ${name === opened ? "opened" : ""}`, x: left - 6, y: row * (i + 0.5) + 3, "text-anchor": "end" }, short.length > 30 ? `\u2026${short.slice(-29)}` : short));
    points.forEach((point, j) => {
      const from = x(j > 0 ? (points[j - 1].x + point.x) / 2 : point.x - 0.5), to = x(((points[j + 1]?.x ?? point.x + 1) + point.x) / 2);
      if (point.value === null || to === from) return;
      const colour = heatColour(point.value, usual), span = Math.max(to - from, point.value === "NaN" ? 3 : 0).toFixed(1);
      cells.set(colour, `${cells.get(colour) ?? ""}M${from.toFixed(1)} ${row * i}h${span}v${row - 1}h-${span}z`);
    });
    for (const [fill, d] of cells) svg.append(make("path", { d, fill }));
  });
  const key = [["a tenth or less", 0.1], ["its median", 1], ["ten times or more", 10], ["not finite", "NaN"]];
  return make("section", {}, make("h2", {}, "Gradient norm by layer, each against its own median", make("span", { class: "dim" }, " (click one for its tensors)")), svg,
    legendOf(key.map(([name, norm]) => ({ name, colour: heatColour(norm, 1) }))));
}

function tableOf({ title, columns, rows, text }) {
  const cells = (tag, values) => values.map((value, i) => make(tag, { class: i < text ? "text" : "" }, value));
  return make("table", {}, make("caption", {}, title), make("tr", {}, cells("th", columns)),
    rows.map((row) => make("tr", { class: row.marked ? "marked" : "" }, cells("td", row.cells))));
}

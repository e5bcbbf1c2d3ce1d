"use strict";
// Names come from users. They reach the page only as text nodes, never as markup.
const data = JSON.parse(document.getElementById("data").textContent);
const tip = document.getElementById("tip");
const TONES = { diverged: "critical", crashed: "critical", "not learning": "critical", stalled: "warning", unwatched: "warning", interrupted: "info", recovered: "warning", "no data": "info" };
const COLOURS = ["#2f7ed8", "#e8810c", "#2ca05a", "#b55bc9", "#1fa8b5", "#a3822b", "#e0608a", "#7a869a"];
const SHAPES = new Set(["svg", "path", "rect", "line", "text", "circle"]);

function make(tag, attributes = {}, ...children) {
  const node = SHAPES.has(tag) ? document.createElementNS("http://www.w3.org/2000/svg", tag) : document.createElement(tag);
  for (const [key, value] of Object.entries(attributes)) node.setAttribute(key, value);
  node.append(...children.flat().filter((child) => child !== null && child !== false));
  return node;
}

function number(value) {
  const size = Math.abs(value);
  return size !== 0 && (size < 1e-3 || size >= 1e5) ? value.toExponential(1) : String(+value.toPrecision(3));
}

function nearest(items, at) {
  return items.reduce((best, item) => (Math.abs(item.at - at) < Math.abs(best.at - at) ? item : best));
}

// Shows `describe(x, y)`, in the picture's own units, beside the pointer.
function withTip(svg, describe) {
  svg.onmousemove = (event) => {
    const box = svg.getBoundingClientRect(), unit = svg.viewBox.baseVal.width / box.width;
    tip.textContent = describe((event.clientX - box.left) * unit, (event.clientY - box.top) * unit);
    tip.hidden = !tip.textContent;
    tip.style.left = `${Math.min(event.clientX + 12, innerWidth - 260)}px`;
    tip.style.top = `${event.clientY + 14}px`;
  };
  svg.onmouseleave = () => (tip.hidden = true);
  return svg;
}

// The horizontal axis, by position in the attempt, since step numbers may jump or go back.
function stepAxis(left, right, bottom) {
  const first = data.curves[0].at, last = Math.max(data.curves.at(-1).at, data.columns.at(-1)?.at ?? 0, first + 1);
  const x = (at) => left + ((Math.min(Math.max(at, first), last) - first) / (last - first)) * (right - left);
  const marks = new Set([0, 1, 2, 3, 4].map((i) => nearest(data.curves, first + ((last - first) * i) / 4)));
  const labels = [...marks].map((mark) => make("text", { x: x(mark.at), y: bottom + 15, "text-anchor": "middle" }, mark.step.toLocaleString("en")));
  return { x, labels, at: (position) => first + ((position - left) / (right - left)) * (last - first) };
}

// Each series has a colour and points with `at`, and `value` or `range` ([low, mean, high]).
function chart(title, series, legend = null) {
  const [width, height, left, right, top, bottom] = [540, 190, 48, 515, 8, 168];
  const values = series.flatMap((one) => one.points.flatMap((point) => point.range ?? point.value ?? []));
  if (values.length === 0) return make("section", {}, make("h2", {}, title), make("p", { class: "dim" }, "No finite values."));
  let [low, high] = [Math.min(...values), Math.max(...values)];
  const logarithmic = low > 0 && high > 20 * low, warp = logarithmic ? Math.log10 : (value) => value;
  [low, high] = low === high ? [low - 1, high + 1] : [warp(low), warp(high)];
  const y = (value) => (bottom - ((warp(value) - low) / (high - low)) * (bottom - top)).toFixed(1);
  const axis = stepAxis(left, right, bottom);
  const svg = make("svg", { viewBox: `0 0 ${width} ${height}`, role: "img", "aria-label": title }, axis.labels);
  for (let i = 0; i <= 3; i++) {
    const level = low + ((high - low) * i) / 3, value = logarithmic ? 10 ** level : level;
    svg.append(make("line", { x1: left, x2: right, y1: y(value), y2: y(value), stroke: "var(--rule)" }),
      make("text", { x: left - 5, y: +y(value) + 4, "text-anchor": "end" }, number(value)));
  }
  for (const { from, to, severity } of data.incidents) {
    const span = Math.max(axis.x(to) - axis.x(from), 2.5);
    svg.append(make("rect", { class: `mark ${severity}`, x: axis.x(from) - 1, y: top, width: span, height: bottom - top, fill: "var(--tone)", opacity: span > 20 ? 0.16 : 0.5 }));
  }
  for (const { points, colour } of series) {
    let line = "", ranges = "", joined = false;
    for (const { at, range, value } of points) {
      const middle = range ? range[1] : value, x = axis.x(at).toFixed(1);
      if (middle != null) line += `${joined ? "L" : "M"}${x} ${y(middle)}h0.01`;
      if (range) ranges += `M${x} ${y(range[0])}V${y(range[2])}`;
      joined = middle != null;
    }
    svg.append(make("path", { d: ranges, stroke: colour, opacity: 0.4 }),
      make("path", { d: line, stroke: colour, fill: "none", "stroke-width": 1.4, "stroke-linecap": "round" }));
  }
  withTip(svg, (x) => {
    const shown = series.map(({ points }) => nearest(points, axis.at(x))).map(({ range, value }) => range?.[1] ?? value);
    return `step ${nearest(data.curves, axis.at(x)).step}: ${shown.map((value) => (value == null ? "none" : number(value))).join(", ")}`;
  });
  return make("section", {}, make("h2", {}, title, logarithmic && make("span", { class: "dim" }, " (log scale)")), svg, legend);
}

function heatColour(norm, usual) {
  if (norm === "NaN") return "#7b1fa2";
  const shift = norm === 0 ? -1 : Math.max(-1, Math.min(1, Math.log10(norm / usual)));
  return `rgba(${shift > 0 ? "226,74,38" : "47,126,216"},${(0.06 + 0.94 * Math.abs(shift)).toFixed(2)})`;
}

function heatMap() {
  const row = Math.max(11, Math.min(18, 300 / data.layers.length)), [left, right] = [170, 1095];
  const bottom = row * data.layers.length, axis = stepAxis(left, right, bottom);
  const edges = [left, ...data.columns.slice(1).map((column, i) => (axis.x(column.at) + axis.x(data.columns[i].at)) / 2), right];
  const svg = make("svg", { id: "heat", viewBox: `0 0 1120 ${bottom + 22}`, "shape-rendering": "crispEdges" }, axis.labels);
  data.layers.forEach(({ name, norms }, i) => {
    const sorted = norms.filter((norm) => norm > 0).sort((a, b) => a - b), usual = sorted[sorted.length >> 1];
    svg.append(make("text", { x: left - 6, y: row * (i + 0.5) + 3, "text-anchor": "end" }, name.length > 26 ? `\u2026${name.slice(-25)}` : name));
    norms.forEach((norm, j) => norm !== null &&
      svg.append(make("rect", { x: edges[j], y: row * i, width: edges[j + 1] - edges[j], height: row - 1, fill: heatColour(norm, usual) })));
  });
  withTip(svg, (x, y) => {
    const layer = data.layers[Math.floor(y / row)], column = nearest(data.columns, axis.at(x));
    const norm = layer?.norms[data.columns.indexOf(column)];
    return norm == null ? "" : `${layer.name} at step ${column.step}: ${norm === "NaN" ? "not finite" : number(norm)}`;
  });
  const key = [["a tenth or less", 0.1], ["its median", 1], ["ten times or more", 10], ["not finite", "NaN"]];
  return make("section", {}, make("h2", {}, "Gradient norm by layer, each against its own median"), svg,
    legendOf(key.map(([name, norm]) => ({ name, colour: heatColour(norm, 1) }))));
}

function legendOf(entries) {
  return make("div", { class: "legend dim" }, entries.map(({ name, colour }) => make("span", {}, make("i", { style: `background:${colour}` }), name)));
}

function tableOf({ title, columns, rows, text }) {
  const cells = (tag, values) => values.map((value, i) => make(tag, { class: i < text ? "text" : "" }, value));
  return make("table", {}, make("caption", {}, title), make("tr", {}, cells("th", columns)),
    rows.map((row) => make("tr", { class: row.marked ? "marked" : "" }, cells("td", row.cells))));
}

function incidentCard(incident, index) {
  const { lines } = incident;
  const card = make("details", { class: `incident ${incident.severity}` },
    make("summary", {}, make("span", { class: "badge" }, incident.severity), `${incident.kind} at step ${incident.firstStep}`,
      make("span", { class: "dim" }, `${incident.open ? ", still open" : `, until step ${incident.lastStep}`} \u00b7 gradwatch explain ${incident.id}`)),
    make("dl", {}, lines.flatMap(([label, text]) => [make("dt", {}, label), make("dd", {}, text)])),
    make("div", { class: "tables" }, incident.tables.map(tableOf)));
  card.open = index === 0 && incident.severity !== "info";
  return card;
}

function ranksSideBySide() {
  const ranks = data.ranks.map((rank, i) => ({ ...rank, colour: COLOURS[i % COLOURS.length] }));
  const of = (field) => ranks.map(({ points, colour }) => ({ colour, points: points.map((point) => ({ at: point.at, value: point[field] })) }));
  return make("div", { class: "pair", id: "ranks" }, chart("Loss by rank", of("loss"), legendOf(ranks)), chart("Own gradient norm by rank", of("norm"), legendOf(ranks)));
}

function render() {
  const curve = (field) => [{ colour: "var(--line)", points: data.curves.map((bucket) => ({ at: bucket.at, range: bucket[field] })) }];
  const facts = data.attempt === undefined ? "No job has reported yet. Does it create a gradwatch.Watch?"
    : `steps: ${data.steps.toLocaleString("en")} \u00b7 with an overflow: ${data.overflowSteps} \u00b7 ranks: ${data.worldSize} \u00b7 attempt ${data.attempt} \u00b7 last heard ${new Date(1000 * data.updated).toLocaleString()}`;
  const drawn = data.curves.length > 0, unlisted = data.incidentCount - data.incidents.length;
  const [worst, ...rest] = data.incidents.map(incidentCard);
  document.title = `${data.job}: ${data.verdict}`;
  document.querySelector("main").append(make("div", {},
    make("header", {}, make("h1", {}, data.job), make("span", { id: "verdict", class: `badge ${TONES[data.verdict] ?? "good"}` }, data.verdict), make("p", { class: "dim" }, facts)),
    worst ?? null,
    drawn && make("div", { class: "pair" }, chart("Loss", curve("loss")), chart("Gradient norm", curve("norm"))),
    drawn && data.layers.length > 0 && heatMap(),
    drawn && data.ranks.length > 1 && ranksSideBySide(),
    data.headroom?.rows.length > 0 && make("section", { id: "headroom" }, make("h2", {}, "Headroom"), make("div", { class: "tables" }, tableOf(data.headroom))),
    rest, unlisted > 0 && make("p", { class: "dim" }, `${unlisted} more: gradwatch incidents`),
    data.others.length > 0 && make("section", {}, make("h2", {}, "Other attempts"),
      data.others.map((other) => make("a", { href: `?${new URLSearchParams(other)}` }, `${other.job} (${other.attempt})`)))));
}

render();

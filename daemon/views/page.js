// The page. What it shows is in its address, so every view is a link.
const TONES = { diverged: "critical", crashed: "critical", "not learning": "critical", stalled: "warning", unwatched: "warning", interrupted: "info", unsure: "warning", recovered: "warning", "no data": "info", "no verdict": "warning" };
const [MOST_POINTS, MOST_COLUMNS] = [4000, 400]; // Past these, the live page starts afresh.
const first = JSON.parse(document.getElementById("data").textContent);
const chosen = Object.fromEntries([...new URLSearchParams(location.search)].filter(([key]) => ["owner", "job", "attempt"].includes(key)));
const unfolded = new Map(); // By id: what the reader has opened or closed.
let view = {}, run = new Run(first), zoomed = null, overlay = null, frame = {}, lost = false;

const nameOf = ({ job, attempt }) => `${job} (${attempt})`;
const badge = (verdict, attributes) => make("span", { class: `badge ${TONES[verdict] ?? "good"}`, ...attributes }, verdict);

function change(changes) {
  view = Object.fromEntries(Object.entries({ ...view, ...changes }).filter(([, value]) => value != null));
  try {
    history.pushState(null, "", `#${new URLSearchParams(view)}`);
  } catch {
    // In a notebook, the page has no address.
  }
  show();
}

// Draws at once with what is known, and again with the daemon's detail.
async function show() {
  const [asked, { owner, job, attempt, others }] = [view, run.facts];
  const other = others.find((each) => nameOf(each) === view.with);
  if (overlay && nameOf(overlay.facts) !== view.with) overlay = null;
  if (other?.curves) overlay = new Run(other);
  if (zoomed?.key !== `${view.from} ${view.to}`) zoomed = null;
  render();
  if (!first.live) return;
  try {
    const [detail, curves] = await Promise.all([
      view.from && !zoomed && ask({ owner, job, attempt, ...run.stretch(+view.from, +view.to) }),
      other && !overlay && ask({ owner: other.owner, job: other.job, attempt: other.attempt, columns: 0 }),
    ]);
    if (asked !== view || !(detail || curves)) return;
    if (detail) zoomed = Object.assign(new Run(detail), { key: `${view.from} ${view.to}` });
    if (curves) overlay = new Run(curves);
  } catch {
    lost = true;
  }
  if (!frame.dragging) render();
}

async function follow(drawn) {
  const began = performance.now();
  try {
    if (!document.hidden) {
      const answer = await ask({ ...chosen, first: run.facts.next ?? 0, columns: 2 });
      const afresh = nameOf(answer) !== nameOf(run.facts) || run.curves.length > MOST_POINTS || run.columns > MOST_COLUMNS;
      if (afresh) [run, zoomed] = [new Run(await ask(chosen)), null];
      else run.add(answer);
      lost = false;
    }
  } catch {
    lost = true;
  }
  const state = JSON.stringify([lost, run.facts.next, run.facts.verdict, run.facts.unheard, run.facts.unseen, run.facts.notes, run.facts.incidents, run.facts.others]);
  const busy = frame.dragging || document.activeElement.tagName === "SELECT" || !getSelection().isCollapsed;
  if (state !== drawn && (!busy || lost)) render();
  setTimeout(follow, Math.max(700, 2 * (performance.now() - began)), busy ? drawn : state);
}

function foldable(id, attributes, open, ...children) {
  const node = make("details", attributes, children);
  node.open = unfolded.get(id) ?? open;
  node.firstChild.onclick = () => void unfolded.set(id, !node.open);
  return node;
}

function incidentCard({ id, kind, severity, first: onset, last, open, lines }, index) {
  return foldable(id, { class: `incident ${severity}` }, index === 0 && severity !== "info",
    make("summary", {}, make("span", { class: "badge" }, severity), `${kind} at step ${onset.step}`,
      make("span", { class: "dim" }, `${open ? ", still open" : `, until step ${last.step}`}${run.facts.worldSize ? ` \u00b7 incident ${id}` : ""}`)),
    make("dl", {}, lines.flatMap(([label, text]) => [make("dt", {}, label), make("dd", {}, text)])),
    make("div", { class: "tables" }, (run.tables.get(id) ?? []).map(tableOf)));
}

function choice(label, key, options) {
  const onchange = ({ target }) => (target.blur(), change({ [key]: target.value || null }));
  const select = make("select", { id: key, onchange }, options.map(([value, text]) => make("option", { value }, text)));
  select.value = options.some(([value]) => value === view[key]) ? view[key] : "";
  return make("label", {}, label, select);
}

function controls({ others }) {
  const drawable = others.filter((other) => first.live || other.curves).map(nameOf);
  return make("nav", {},
    view.from ? make("button", { id: "unzoom", onclick: () => change({ from: null, to: null }) }, `Steps ${view.from} to ${view.to}: show all`) : make("span", { class: "dim" }, "Drag across a chart to zoom."),
    drawable.length > 0 && choice("Overlay ", "with", [["", "nothing"], ...drawable.map((name) => [name, name])]),
    choice("Scheme ", "scheme", [["", "the system's"], ["light", "light"], ["dark", "dark"]]));
}

function attempts({ others }) {
  const row = (other) => make("tr", {},
    make("td", { class: "text" }, first.live ? make("a", { href: `?${new URLSearchParams({ owner: other.owner, job: other.job, attempt: other.attempt })}` }, nameOf(other)) : nameOf(other)),
    make("td", { class: "text" }, other.owner), make("td", { class: "text" }, badge(other.verdict)), make("td", {}, `${other.steps.toLocaleString("en")} steps`));
  return foldable("others", { id: "others" }, false, make("summary", {}, `Other jobs and attempts (${others.length})`), make("table", {}, others.map(row)));
}

function charts(facts) {
  const axis = run.axis, shown = zoomed ?? run;
  const ends = [run, overlay].flatMap((each) => (each?.curves.length ? [each.curves[0], each.curves.at(-1)] : [])).map((point) => point[axis]);
  ends.push(...run.lines("layer", axis).slice(0, 1).map(({ points }) => points.at(-1).x));
  const [from, to] = +view.to > +view.from ? [+view.from, +view.to] : [Math.min(...ends), Math.max(...ends, ends[0] + 1)];
  const marks = facts.incidents.map(({ first: onset, last, severity }) => ({ from: onset[axis], to: last[axis], severity }));
  frame = { from, to, marks, zoom: (low, high) => change({ from: String(low), to: String(high) }) };
  const whole = (title, field) => chart(frame, title, overlay ? [shown.curve(field, axis, nameOf(facts)), overlay.curve(field, axis, nameOf(overlay.facts))] : [shown.curve(field, axis)]);
  const of = (title, name) => chart(frame, title, shown.lines(name, axis));
  const layers = shown.lines("layer", axis).sort((a, b) => facts.layers.indexOf(a.name) - facts.layers.indexOf(b.name));
  const empty = (title, why) => make("section", {}, make("h2", {}, title), make("p", { class: "dim" }, why));
  const scalars = [...new Set(shown.curves.flatMap(Object.keys))].filter((field) => field[0] === "=").sort();
  const isLone = (field) => shown.curve(field, axis).points.every(({ value }, i) => i === 0 && !Array.isArray(value));
  const lone = scalars.filter(isLone).map((field) => `${field.slice(1)} ${number(shown.curve(field, axis).points[0].value)}`);
  const pair = (attributes, ...parts) => make("div", { class: "pair", ...attributes }, parts);
  return [
    pair({ id: "curves" }, whole("Loss", "loss") ?? empty("Loss", "No finite values."), whole("Gradient norm", "norm")),
    layers.length > 0 && heatMap(frame, layers, view.layer, (name) => change({ layer: name === view.layer ? null : name })),
    view.layer && pair({ id: "layer" }, of(`Gradient norms in ${readable(view.layer)}`, `grad ${view.layer}`) ?? empty(readable(view.layer), "Its tensors are not kept for these steps."),
      of(`RMS of the weights in ${readable(view.layer)}`, `param ${view.layer}`)),
    pair({ id: "signals" }, of("RMS of activations", "activation"), of("Largest attention logit, or a bound on it", "attention"),
      of("Update, as a share of the weights", "update"), whole("Learning rate", "rate"), of("Learning rate by group", "rates"), whole("Loss scale", "scale")),
    pair({ id: "ranks" }, of("Loss by rank", "rank loss"), of("Own gradient norm by rank", "rank norm")),
    scalars.length > 0 && foldable("scalars", { id: "scalars" }, true, make("summary", {}, `The job's own scalars (${scalars.length})`),
      pair({}, ...scalars.filter((field) => !isLone(field)).map((field) => whole(field.slice(1), field))),
      lone.length > 0 && make("p", {}, `With one value: ${lone.join("; ")}`),
      first.moreScalars && make("p", { class: "dim" }, "The job has more scalars than are charted here. The export has them all.")),
  ];
}

function underflow({ underflows, countedFor }, format) {
  // Where the values leave a doubt, the count is taken for fp16's, which is the default.
  const measured = countedFor.includes(format) && (format === "float16" || countedFor.length === 1);
  if (measured && underflows.length > 0) return tableOf({ title: `Most lost to underflow in ${format}`, columns: ["tensor", "kind", "step", "rounds to zero"], rows: underflows, text: 2 });
  return make("p", { id: "underflow" }, `Underflow in ${format}: ${measured ? "none." : `not measured. To measure it, give the Watch underflow=torch.${format}.`}`);
}

function headroom(facts) {
  const { steps, stepsWithInner, formats } = facts.headroom, names = Object.keys(formats).filter((name) => name !== "own");
  const format = names.includes(view.format) ? view.format : null, { values, gradients } = formats[format ?? "own"];
  const nearest = (what, rows) => rows.length > 0 && tableOf({ title: `Nearest to the top of ${format ?? "their format"}: ${what}`, columns: ["tensor", "kind", "format", "step", "abs max", "doublings left"], rows, text: 3 });
  const unmeasured = stepsWithInner > 0 ? [] : [{ cells: ["inside the blocks", "", "", "", "", "not measured"], marked: format !== null }];
  const inside = stepsWithInner > 0 ? `The inputs and outputs of the layers inside the blocks were read in ${stepsWithInner.toLocaleString("en")} of them.`
    : 'Values inside the blocks were not measured, and may be far larger. To measure them, give the Watch every={"inner_activation": 10}, in a run without torch.compile.';
  return make("section", { id: "headroom" }, make("h2", {}, "Headroom ", choice("in ", "format", [["", "their own format"], ...names.map((name) => [name, name])])),
    make("p", { class: "dim" }, `The worst of ${steps.toLocaleString("en")} of the ${facts.steps.toLocaleString("en")} steps. ${inside}`),
    make("div", { class: "tables" }, nearest("activations and weights", [...unmeasured, ...values]), nearest("gradients", gradients), format && underflow(facts.headroom, format)));
}

function summary(facts) {
  if (facts.attempt === undefined) return "No job has reported yet. Does it create a gradwatch.Watch, or run with --attach?";
  const parts = [`steps: ${facts.steps.toLocaleString("en")}`, `with an overflow: ${facts.overflowSteps}`, facts.worldSize && `ranks: ${facts.worldSize}`, facts.owner && `owner ${facts.owner}`, `attempt ${facts.attempt}`];
  return [...parts, facts.updated && `last heard ${new Date(1000 * facts.updated).toLocaleString()}`].filter(Boolean).join(" \u00b7 ");
}

function render() {
  const { facts } = run, [worst, ...rest] = facts.incidents.map(incidentCard), unlisted = facts.incidentCount - facts.incidents.length;
  document.title = `${facts.job}: ${lost ? "no answer" : facts.verdict}`;
  document.documentElement.style.colorScheme = view.scheme === "dark" || view.scheme === "light" ? view.scheme : "";
  document.querySelector("main").replaceChildren(make("div", {},
    make("header", {}, make("h1", {}, facts.job), badge(facts.verdict, { id: "verdict" }),
      lost && make("span", { id: "lost", class: "badge warning" }, "the daemon does not answer, so this may be out of date"), make("p", { id: "facts", class: "dim" }, summary(facts))),
    facts.unheard && make("p", { id: "unheard" }, facts.unheard),
    facts.notes.length > 0 && make("p", { id: "notes" }, facts.notes.join(" ")),
    facts.unseen?.length > 0 && make("section", { id: "unseen" }, make("h2", {}, "Not seen in this run"), facts.unseen.map((signal) => make("p", { class: "dim" }, signal))),
    facts.others.length > 0 && attempts(facts),
    worst,
    run.curves.length > 0 && [controls(facts), ...charts(facts)],
    facts.headroom?.steps > 0 && headroom(facts),
    rest, unlisted > 0 && make("p", { class: "dim" }, `${unlisted} more incidents are not listed here.`)));
}

function readAddress() {
  view = Object.fromEntries(new URLSearchParams(location.hash.slice(1)));
  show();
}

addEventListener("popstate", readAddress);
readAddress();
if (first.live) setTimeout(follow, 700);

// What the page knows of an attempt, and how it learns more from a daemon.
class Run {
  constructor(answer) {
    this.curves = [];
    this.columns = 0;
    this.charts = new Map(); // By chart, and then by name: points with `at`, `step` and `value`.
    this.tables = new Map(); // By incident. An answer has only those that may have changed.
    this.add(answer);
  }

  // `answer` goes on where the last one ended.
  add(answer) {
    this.facts = { ...answer, headroom: worstOfBoth(this.facts?.headroom, answer.headroom) };
    this.curves.push(...answer.curves);
    this.columns += answer.columns?.length ?? 0;
    for (const { chart, name, values } of answer.series ?? []) {
      if (!this.charts.has(chart)) this.charts.set(chart, new Map());
      const lines = this.charts.get(chart), points = lines.get(name) ?? [];
      for (let i = 0; i < values.length; i += 2) points.push({ ...answer.columns[values[i]], value: values[i + 1] });
      lines.set(name, points);
    }
    for (const { id, tables } of answer.incidents ?? []) if (tables) this.tables.set(id, tables);
  }

  // Step numbers are the axis, unless they go back. Then it is the position in the attempt.
  get axis() {
    return this.curves.every(({ step }, i) => i === 0 || step >= this.curves[i - 1].step) ? "step" : "at";
  }

  // The positions around a part of the axis.
  stretch(from, to) {
    const axis = this.axis, after = this.curves.find((point) => point[axis] > to);
    return { first: (this.curves.findLast((point) => point[axis] <= from) ?? { at: 0 }).at, last: after?.at ?? this.facts.next };
  }

  curve(field, axis, name = "") {
    // A scalar may be logged only now and then. In other curves a gap is a step that was not finite.
    const points = field[0] === "=" ? this.curves.filter((point) => field in point) : this.curves;
    return { name, points: points.map((point) => ({ x: point[axis], step: point.step, value: point[field] })) };
  }

  lines(chart, axis) {
    return [...(this.charts.get(chart) ?? [])].map(([name, points]) => ({ name, points: points.map((point) => ({ ...point, x: point[axis] })) }));
  }
}

const WORST_ROWS = 6; // As many as the daemon sends for a table.

// Joins the headroom of two stretches of steps.
function worstOfBoth(earlier, later) {
  if (!earlier || !later) return earlier ?? later;
  const rows = (a, b) => [...a, ...b].sort((x, y) => y.badness - x.badness)
    .filter((row, i, all) => all.findIndex(({ key }) => key === row.key) === i).slice(0, WORST_ROWS);
  const tables = (a, b) => ({ values: rows(a.values, b.values), gradients: rows(a.gradients, b.gradients) });
  return {
    steps: earlier.steps + later.steps,
    stepsWithInner: earlier.stepsWithInner + later.stepsWithInner,
    underflows: rows(earlier.underflows, later.underflows),
    countedFor: earlier.countedFor.filter((name) => later.countedFor.includes(name)),
    formats: Object.fromEntries(Object.entries(later.formats).map(([name, each]) => [name, tables(earlier.formats[name], each)])),
  };
}

async function ask(parameters) {
  const url = new URL(`_page?${new URLSearchParams(parameters)}`, location.href);
  url.username = url.password = "";
  const response = await fetch(url, { signal: AbortSignal.timeout(20000) });
  if (!response.ok) throw new Error(await response.text());
  return response.json();
}

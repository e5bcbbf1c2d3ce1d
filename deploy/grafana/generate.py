"""Writes the dashboards as JSON into the given folder. They need ../prometheus/recording.yml."""

import json
import sys
from pathlib import Path
from typing import Any

from grafana_foundation_sdk.builders import dashboard
from grafana_foundation_sdk.cog.encoder import JSONEncoder
from grafana_foundation_sdk.models.dashboard import VariableRefresh, VariableSort
from panels import (
    SOURCE,
    board,
    curves,
    curves_with_band,
    finite_or_not,
    heat_map,
    number,
    rows,
    verdict,
    yes_or_no,
)

ORIGINS = "origin_details:gradwatch_incident_first_step:max"
ACTIVE = "training_job_kind_severity:gradwatch_incident_active:max"
VERDICTS = "training_job_verdict:gradwatch_verdict:worst"
# What tells one job from another. An empty $owner selects the job that has no owner.
IDENTITY = "owner, training_job"
JOB = 'owner="$owner", training_job="$job"'
ALERTING = 'severity!="info"'
EARLY_KINDS = (
    "activation_growth|attention_logits|update_spike|router_collapse|rank_outlier|corruption"
)
EARLY = f'kind=~"{EARLY_KINDS}", {ALERTING}'


def select(name: str, *matchers: str) -> str:
    return name + "{" + ", ".join(matchers) + "}" if matchers else name


def recorded(rule: str, *jobs: str) -> str:
    return select(f"training_job:gradwatch_{rule}", *jobs)


def only_while(state: str, series: str, *jobs: str) -> str:
    """The daemon holds a job's last finite values, which must not be drawn as the present."""
    return f"{series} and on ({IDENTITY}) {recorded(f'{state}:bool', *jobs)} == 1"


def last(series: str) -> str:
    """A job leaves /metrics when it ends, and must not leave the dashboard with it."""
    return f"last_over_time({series}[$__range])"


def last_verdicts(*jobs: str) -> str:
    """One series for each job. A job that has vanished while healthy is not called healthy."""
    now = select(VERDICTS, *jobs)
    # A subquery's steps can be too far apart to see a verdict that lasted for one scrape.
    times = last(select("training_job_verdict:gradwatch_verdict:timestamp", *jobs))
    past = f"topk by ({IDENTITY}) (1, {times}) > bool 0"
    gone = f'label_replace({past}, "verdict", "last seen healthy", "verdict", "healthy")'
    return f"{now} or on ({IDENTITY}) {gone}"


def had(kind: str, *jobs: str) -> str:
    """For each job, whether it had such an incident in the time range."""
    active = select(ACTIVE, *jobs, f'kind="{kind}"')
    return f"max by ({IDENTITY}) (max_over_time({active}[$__range]))"


def incidents_in_range() -> str:
    """A node that knows only the origin's rank may have been scraped before the rank's own."""
    with_host = last(select(ORIGINS, JOB, 'host!=""'))
    return f"{with_host} or on (attempt, kind, severity, rank) {last(select(ORIGINS, JOB))}"


def safe_checkpoints() -> str:
    """For each attempt, the lowest of what its nodes called safe when each was last scraped."""
    steps = last(select("gradwatch_safe_checkpoint_step", JOB))
    named = last(select("instance_path:gradwatch_safe_checkpoint_step:timestamp", JOB))
    scraped = last(select("instance:gradwatch_job:timestamp", JOB))
    standing = f"{steps} and ({named} >= on (instance) group_left () {scraped})"
    return f"bottomk by (attempt) (1, min by (attempt, path) ({standing}))"


def in_numeric_order(layers: str) -> str:
    """Rows come in the order of their names, so blocks.2 and blocks.10 get three digits."""
    for zeros, digits in (("00", "[0-9]"), ("0", "[0-9][0-9]")):
        name = f"(.*[.]|)({digits})"
        layers = f'label_replace({layers}, "layer", "${{1}}{zeros}$2", "layer", "{name}")'
    return layers


def fleet() -> dashboard.Dashboard:
    jobs_with = "severity:gradwatch_jobs_with_incident:count"
    each = "{{training_job}} {{owner}}"
    # A job may crash before its first step.
    jobs = f"({last_verdicts()}) * on ({IDENTITY}) group_left {last(recorded('step:max'))}"
    jobs += f" or on ({IDENTITY}) 0 * ({last_verdicts()})"
    not_finite = f"sum({recorded('step_overflow:max')})"
    warned = f"sum(max by ({IDENTITY}) ({select(ACTIVE, EARLY)}))"
    rates = only_while("running", recorded("steps:rate5m"))
    peaks = only_while("running_finite", recorded("grad_norm_peak:max"))
    return (
        board("gradwatch-fleet", "fleet")
        .with_panel(number("Jobs running", f"sum({recorded('running:bool')})", span=6))
        .with_panel(number("Ranks", "fleet:gradwatch_ranks_connected:sum", span=6))
        .with_panel(
            number("Jobs, NaN or Inf", not_finite, alarm="red", span=6).description(
                "Jobs whose last step was not finite, up to 15 minutes after their end."
            )
        )
        .with_panel(number("Jobs, early warning", warned, alarm="orange", span=6))
        .with_panel(
            number("Jobs, critical", jobs_with + '{severity="critical"}', alarm="red", span=6)
        )
        .with_panel(
            number("Jobs, warning", jobs_with + '{severity="warning"}', alarm="orange", span=6)
        )
        .with_panel(number("Crashed in this range", f"sum({had('crash')})", alarm="red", span=6))
        .with_panel(
            number("Unwatched in this range", f"sum({had('unwatched')})", alarm="orange", span=6)
        )
        .with_panel(rows("Active incidents", select(ORIGINS, ALERTING), "first step"))
        .with_panel(rows("Jobs in this range", jobs, "step", span=12).height(8))
        .with_panel(
            curves("Running jobs by verdict", {"{{verdict}}": "verdict:gradwatch_jobs:count"})
        )
        .with_panel(curves("Steps a second", {each: rates}))
        .with_panel(curves("Peak norm", {each: peaks}, log=True))
    )


def chooser(name: str, query: str) -> dashboard.QueryVariable:
    return (
        dashboard.QueryVariable(name)
        .label(name.title())
        .datasource(SOURCE)
        .query(query)
        .refresh(VariableRefresh.ON_TIME_RANGE_CHANGED)
        .sort(VariableSort.ALPHABETICAL_ASC)
    )


def owner_chooser() -> dashboard.QueryVariable:
    """label_values() leaves out a job without an owner. Brackets keep its empty name listed."""
    jobs = last(recorded("running:bool", 'training_job="$job"'))
    owners = f'count by (choice) (label_replace({jobs}, "choice", "<$1>", "owner", "(.*)"))'
    return (
        chooser("owner", f"query_result({owners})")
        .regex("/<(.*)>/")
        .description("Blank for a job whose ranks give no owner.")
    )


def job() -> dashboard.Dashboard:
    def of(rule: str) -> str:
        return recorded(rule, JOB)

    def running(rule: str) -> str:
        return only_while("running", of(rule), JOB)

    def finite(series: str) -> str:
        return only_while("running_finite", series, JOB)

    def largest(**metrics: str) -> dict[str, str]:
        return {legend: finite(of(f"{metric}:max")) for legend, metric in metrics.items()}

    def most(metric: str) -> dict[str, str]:
        nodes = select("instance:gradwatch_current:info", JOB)
        current = f"{select(f'gradwatch_{metric}', JOB)} and on (instance) {nodes}"
        return {"rank {{rank}} on {{host}}": f"topk(16, {finite(current)})"}

    # One more than the step, since Grafana draws nothing for a value of 0.
    incidents = (
        dashboard.AnnotationQuery()
        .name("Incidents")
        .datasource(SOURCE)
        .icon_color("red")
        .expr(f"abs({select(ORIGINS, JOB, ALERTING)}) + 1")
    )
    layer_norms = select("training_job_layer:gradwatch_grad_norm:root_sum", JOB)
    layers = in_numeric_order(finite(f"log10({layer_norms} > 0)"))
    norms = largest(last="grad_norm", peak="grad_norm_peak")
    ranks = {"connected": of("ranks_connected:sum"), "in the job": running("world_size:max")}
    is_running = f"{of('running:bool')} or 0 * {last(of('running:bool'))}"
    idle = f"time() - max({last(select('gradwatch_last_step_timestamp_seconds', JOB))})"
    overflow_steps = f"max({last(select('gradwatch_overflow_steps_total', JOB))})"
    overflow = of("step_overflow:max")
    share = {"share": running("overflow_steps:ratio5m")}
    early = select(ACTIVE, JOB, EARLY)
    warned = f"sum(max by (kind) (max_over_time({early}[$__range])))"
    updates = largest(
        RMS="update_rms_max", relative="update_relative_max", surprise="update_surprise_max"
    )
    return (
        board("gradwatch-job", "job")
        .with_variable(chooser("job", f"label_values({recorded('running:bool')}, training_job)"))
        .with_variable(owner_chooser())
        .annotation(incidents)
        .with_panel(verdict(last_verdicts(JOB)))
        .with_panel(finite_or_not("Last step", last(overflow)))
        .with_panel(yes_or_no("Running", is_running, alarm="green"))
        .with_panel(number("Step", last(of("step:max"))))
        .with_panel(number("Since the last step", idle, unit="s"))
        .with_panel(number("Overflow steps", overflow_steps, alarm="orange"))
        .with_panel(
            rows("Safe checkpoint", safe_checkpoints(), "step", span=12)
            .description(
                "The newest safe checkpoint of an attempt. Where nodes differ, the lowest."
            )
            .no_value("None is safe, or none was saved")
            .height(4)
        )
        .with_panel(
            number("Early warnings in this range", warned, alarm="orange").description(
                f"How many of these came: {EARLY_KINDS.replace('|', ', ')}."
            )
        )
        .with_panel(yes_or_no("Crashed in this range", had("crash", JOB), alarm="red"))
        .with_panel(yes_or_no("Unwatched in this range", had("unwatched", JOB), alarm="orange"))
        .with_panel(rows("Incidents in this range", incidents_in_range(), "first step").height(5))
        .with_panel(curves_with_band("Loss", largest(loss="loss"), overflow))
        .with_panel(curves_with_band("Gradient norm", norms, overflow, log=True))
        .with_panel(
            curves("Steps that overflow", share, unit="percentunit", span=8).description(
                "Their share of the last five minutes' steps."
            )
        )
        .with_panel(curves("Loss scale", {"scale": running("loss_scale:max")}, log=True, span=8))
        .with_panel(
            curves("Learning rate", {"rate": running("learning_rate:max")}, unit="sci", span=8)
        )
        .with_panel(curves("Early warnings", {"{{kind}}": f"max by (kind) ({early})"}, span=8))
        .with_panel(
            curves("Largest activation", largest(RMS="activation_rms_max"), log=True, span=8)
        )
        .with_panel(
            curves(
                "Largest attention logit", largest(bound="attention_logit_max"), log=True, span=8
            )
        )
        .with_panel(curves("Largest update", updates, log=True, span=8))
        .with_panel(
            curves("Idle experts", largest(share="experts_idle_ratio"), unit="percentunit", span=8)
        )
        .with_panel(curves("Stuck weights", largest(weights="weights_stuck"), span=8))
        .with_panel(heat_map("Gradient norm by layer, log10", layers, "{{layer}}"))
        .with_panel(curves("Ranks", ranks, span=8))
        .with_panel(curves("Highest losses of ranks", most("rank_loss"), span=8))
        .with_panel(curves("Largest own gradients", most("rank_grad_norm"), log=True, span=8))
    )


def health() -> dashboard.Dashboard:
    def worst(expression: str) -> dict[str, str]:
        return {"{{instance}}": f"topk(10, {expression})"}

    def rate(counter: str) -> str:
        return f"rate(gradwatch_{counter}_total[$__rate_interval])"

    def totals(*counters: str) -> dict[str, str]:
        return {counter.replace("_", " "): f"sum({rate(counter)})" for counter in counters}

    up = 'up{job="gradwatch"}'
    scrapes = 'scrape_duration_seconds{job="gradwatch"}'
    filled = "gradwatch_store_bytes / gradwatch_store_max_bytes"
    return (
        board("gradwatch-health", "own health")
        .with_panel(number("Daemons up", f"sum({up})"))
        .with_panel(number("Daemons down", f"sum(1 - {up})", alarm="red"))
        .with_panel(number("Stores failing", "sum(1 - gradwatch_store_healthy)", alarm="red"))
        .with_panel(
            number(
                "Archives failing", "sum(1 - gradwatch_archive_healthy)", alarm="red", span=6
            ).no_value("no archive")
        )
        .with_panel(number("Streams", "sum(gradwatch_streams)", span=6))
        .with_panel(curves("Cores", worst(rate("process_cpu_seconds")), span=8))
        .with_panel(
            curves("Memory", worst("gradwatch_process_resident_memory_bytes"), unit="bytes", span=8)
        )
        .with_panel(curves("Store, of its cap", worst(filled), unit="percentunit", span=8))
        .with_panel(curves("Summaries a second", totals("summaries"), span=8))
        .with_panel(curves("Lost a second", totals("records_dropped", "partial_steps"), span=8))
        .with_panel(curves("Limited a second", totals("streams_refused", "batches_slowed"), span=8))
        .with_panel(
            curves("Pushes a second", totals("pushes", "push_failures", "pushes_dropped"), span=8)
        )
        .with_panel(curves("Slowest scrapes", worst(scrapes), unit="s", span=8))
        .with_panel(
            curves("Archived a second", totals("archive_writes", "archive_failures"), span=8)
        )
        .with_panel(rows("Versions", "count by (version) (gradwatch_build_info)", "daemons"))
    )


def as_json(builder: dashboard.Dashboard) -> str:
    built: dict[str, Any] = json.loads(JSONEncoder().encode(builder.build()))
    for position, panel in enumerate(built["panels"]):
        panel["id"] = position + 1
    # Prometheus's own keys, which the SDK's annotation lacks.
    for annotation in built["annotations"].get("list", []):
        annotation["titleFormat"] = "{{severity}} {{kind}}"
        annotation["tagKeys"] = "attempt,rank,host,phase,tensor"
    return json.dumps(built, indent=1, sort_keys=True) + "\n"


if __name__ == "__main__":
    folder = Path(sys.argv[1])
    folder.mkdir(exist_ok=True)
    for make in (fleet, job, health):
        (folder / f"{make.__name__}.json").write_text(as_json(make()))

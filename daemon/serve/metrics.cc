#include "daemon/serve/metrics.h"

#include <prometheus/metric_family.h>
#include <prometheus/text_serializer.h>
#include <unistd.h>

#include <algorithm>
#include <cfloat>
#include <cmath>
#include <ctime>
#include <fstream>
#include <map>
#include <vector>

#include "absl/strings/str_cat.h"
#include "daemon/incidents/verdict.h"
#include "daemon/views/labels.h"

namespace gradwatch::daemon {
namespace {

using Labels = std::vector<prometheus::ClientMetric::Label>;

// Gathers one scrape's samples into families.
class Scrape {
 public:
  // The samples that follow are this job's.
  void SetJob(const AttemptRow& attempt) {
    labels_ = {{"training_job", attempt.job}};
    if (!attempt.owner.empty()) labels_.push_back({"owner", attempt.owner});
  }

  void Counter(const char* name, const char* help, double value) {
    Add(name, help, prometheus::MetricType::Counter, {}).counter.value = value;
  }

  void Gauge(const char* name, const char* help, std::optional<double> value,
             const Labels& labels = {}) {
    if (!value || !std::isfinite(*value)) return;
    Add(name, help, prometheus::MetricType::Gauge, labels).gauge.value = *value;
  }

  std::string Text() && {
    std::vector<prometheus::MetricFamily> families;
    for (auto& [name, family] : families_) families.push_back(std::move(family));
    return prometheus::TextSerializer().Serialize(families);
  }

 private:
  prometheus::ClientMetric& Add(const char* name, const char* help, prometheus::MetricType type,
                                const Labels& labels) {
    prometheus::MetricFamily& family = families_[name];
    if (family.metric.empty()) family = {absl::StrCat("gradwatch_", name), help, type, {}};
    prometheus::ClientMetric& metric = family.metric.emplace_back();
    metric.label = labels_;
    metric.label.insert(metric.label.end(), labels.begin(), labels.end());
    return metric;
  }

  Labels labels_;
  std::map<std::string_view, prometheus::MetricFamily> families_;
};

void AddCounters(Scrape& scrape, const Job& job) {
  const auto [steps, overflow_steps, partial_steps, dropped] = job.totals();
  double connected = 0;
  for (const auto& attempt : job.attempts()) {
    for (const auto& [number, rank] : attempt->roster().ranks())
      connected += rank.stream != 0 ? 1 : 0;
  }
  scrape.Counter("steps_total", "Training steps closed.", steps);
  scrape.Counter("overflow_steps_total", "Steps with a non-finite loss, gradient or parameter.",
                 overflow_steps);
  scrape.Counter("partial_steps_total", "Steps closed without all of this node's ranks.",
                 partial_steps);
  scrape.Counter("records_dropped_total", "Records that this node's ranks could not deliver.",
                 dropped);
  scrape.Gauge("ranks_connected", "Ranks with an open stream to this daemon.", connected);
}

void AddGauges(Scrape& scrape, const Attempt& attempt) {
  const Gauges& gauges = attempt.gauges();
  scrape.Gauge("world_size", "Ranks in the whole job.", attempt.row().world_size);
  scrape.Gauge("step", "The number of the last step.", gauges.step);
  scrape.Gauge("last_step_timestamp_seconds", "When the last step ended.", gauges.step_time);
  if (gauges.step) {
    scrape.Gauge("step_overflow",
                 "1 if the last step had a non-finite loss, gradient or parameter.",
                 gauges.overflow ? 1 : 0);
  }
  scrape.Gauge("loss", "The last finite loss, averaged over the job's ranks.", gauges.loss);
  scrape.Gauge("grad_norm", "The last finite job-wide gradient norm, unscaled and unclipped.",
               gauges.grad_norm);
  if (gauges.grad_norm) {
    scrape.Gauge("grad_norm_peak", "The largest finite norm of the last one to two minutes.",
                 gauges.grad_norm_peak.value());
  }
  scrape.Gauge("loss_scale", "The loss scale.", gauges.loss_scale);
  scrape.Gauge("learning_rate", "The first parameter group's learning rate.", gauges.learning_rate);
}

// Jobs that run side by side under one name share the series, so the worst stands.
void AddVerdict(Scrape& scrape, const Job& job) {
  const Attempt& attempt = *job.attempts().back();
  Verdict verdict = Verdict::kNoData;
  for (const auto& each : job.attempts()) {
    if (each.get() != &attempt && (!each->connected() || each->row().ended())) continue;
    verdict =
        std::max(verdict, VerdictOf(each->incidents(), each->row().next_sequence, each->row().end));
  }
  for (const std::string_view name : kVerdictNames) {
    if (attempt.brief() && name != NameOf(verdict)) continue;
    scrape.Gauge("verdict", "1 for the job's verdict.", name == NameOf(verdict) ? 1 : 0,
                 {{"verdict", std::string(name)}});
  }
}

Labels LabelsOf(const Rank& rank) {
  return {{"rank", absl::StrCat(rank.number)}, {"host", rank.host}};
}

void AddDetail(Scrape& scrape, const Attempt& attempt) {
  for (const auto& [number, rank] : attempt.roster().ranks()) {
    scrape.Gauge("rank_connected", "1 while the rank has a stream to this daemon.",
                 rank.stream != 0 ? 1 : 0, LabelsOf(rank));
  }
  for (const auto& [name, help, value] : attempt.measures()) scrape.Gauge(name, help, value);
  for (const auto& [name, value] : attempt.gauges().scalars) {
    scrape.Gauge("scalar", "The last finite value of one of the job's own numbers.", value,
                 {{"name", name}});
  }
  const std::optional<Detail> detail = attempt.detail();
  if (!detail) return;
  for (const auto& [number, values] : detail->ranks) {
    const Labels labels = LabelsOf(attempt.roster().ranks().at(number));
    scrape.Gauge("rank_loss", "The rank's own loss.", values.loss, labels);
    scrape.Gauge("rank_grad_norm", "The norm of the rank's own gradient, before the reduction.",
                 values.own_norm, labels);
  }
  for (const auto& [layer, square] : detail->layer_squares) {
    scrape.Gauge("layer_grad_norm_squared", "This node's part of a layer's squared gradient norm.",
                 std::min(square, DBL_MAX), {{"layer", layer}});
  }
  // So that silence never reads as health.
  for (const auto& [kind, tensors] : detail->silent_tensors) {
    scrape.Gauge("tensors_silent",
                 "Tensors that some rank expected in the last step and did not see.", tensors,
                 {{"kind", std::string(NameOf(kind))}});
  }
  scrape.Gauge("observations_lost",
               "Tensors of the last step that could not be read, or were beyond the limit.",
               detail->lost_observations);
}

void AddIncidents(Scrape& scrape, const Job& job, const Home& home, Seconds now) {
  const Attempt& latest = *job.attempts().back();
  const bool brief = latest.brief();
  const std::vector<const Incident*> active = job.ActiveIncidents(now);
  for (const std::string_view kind : kIncidentKindNames) {
    for (const std::string_view severity : kSeverityNames) {
      const bool any = std::any_of(active.begin(), active.end(), [&](const Incident* incident) {
        return NameOf(incident->kind) == kind && NameOf(incident->severity) == severity;
      });
      if (brief && !any) continue;
      scrape.Gauge("incident_active", "1 while an incident is open, and for five minutes at least.",
                   any ? 1 : 0, {{"kind", std::string(kind)}, {"severity", std::string(severity)}});
    }
  }
  std::map<std::string, NamedCheckpoint> safe;  // By attempt.
  for (const Incident* incident : active) {
    if (incident->checkpoint) safe.emplace(incident->attempt, *incident->checkpoint);
  }
  if (latest.safe_checkpoint()) safe.emplace(latest.row().name, *latest.safe_checkpoint());
  for (const auto& [attempt, checkpoint] : safe) {
    scrape.Gauge("safe_checkpoint_step", "The newest safe checkpoint.", checkpoint.step,
                 {{"path", Printable(checkpoint.path)}, {"attempt", attempt}});
  }
  for (const Incident* incident : active) {
    Labels labels = {{"id", incident->id}};
    for (const auto& [name, value] : LabelsOf(*incident)) labels.push_back({name, value});
    labels.push_back({"details", home.Details(*incident)});
    labels.push_back({"link", home.Link(*incident)});
    scrape.Gauge("incident_precedence", "Of a job's nodes, the one with the lowest has the origin.",
                 Precedence(*incident), labels);
    scrape.Gauge("incident_first_step",
                 "Where an active incident began; the labels give its origin.",
                 incident->first.step, labels);
  }
}

void AddOwnCounters(Scrape& scrape, const Counters& counters) {
  scrape.Gauge("streams", "Open streams.", counters.streams);
  scrape.Counter("streams_refused_total", "Streams ended for malformed input, silence or a limit.",
                 counters.streams_refused);
  scrape.Counter("batches_slowed_total", "Batches that waited for their job's rate limit.",
                 counters.batches_slowed);
  scrape.Counter("summaries_total", "Tensor summaries received.", counters.summaries);
  scrape.Counter("pushes_total", "Posts that an Alertmanager or a webhook took.", counters.pushes);
  scrape.Counter("push_failures_total", "Tries at a post that failed.", counters.push_failures);
  scrape.Counter("pushes_dropped_total", "Posts that were rejected, or had no room to wait.",
                 counters.pushes_dropped);
  if (!counters.has_archive) return;
  scrape.Gauge("archive_healthy", "1 unless the last try at the archive failed.",
               counters.archive_fails ? 0 : 1);
  scrape.Counter("archive_writes_total",
                 "Times that an attempt was brought up to date in the archive.",
                 counters.archive_writes);
  scrape.Counter("archive_failures_total", "Failed tries at writing the archive.",
                 counters.archive_failures);
}

void AddProcess(Scrape& scrape) {
  scrape.Gauge("build_info", "The daemon's version.", 1, {{"version", GRADWATCH_VERSION}});
  scrape.Counter("process_cpu_seconds_total", "The daemon's CPU time.",
                 static_cast<double>(std::clock()) / CLOCKS_PER_SEC);
  double size = 0;
  double resident = 0;
  if (std::ifstream("/proc/self/statm") >> size >> resident) {
    scrape.Gauge("process_resident_memory_bytes", "The daemon's memory.", resident * getpagesize());
  }
}

}  // namespace

std::string RenderMetrics(const Node& node, Seconds now, const Home& home) {
  Scrape scrape;
  AddProcess(scrape);
  AddOwnCounters(scrape, node.counters());
  node.Inspect([&](const Node::View& view) {
    scrape.Gauge("store_healthy", "1 while steps are being saved.", view.store.healthy() ? 1 : 0);
    scrape.Gauge("store_bytes", "The size of the stored data.", view.store.bytes());
    scrape.Gauge("store_max_bytes", "The cap on that.", view.store.max_bytes());
    for (const auto& [name, job] : view.jobs) {
      const Attempt& latest = *job.attempts().back();
      scrape.SetJob(latest.row());
      AddCounters(scrape, job);
      AddGauges(scrape, latest);
      AddVerdict(scrape, job);
      if (!latest.brief()) AddDetail(scrape, latest);
      AddIncidents(scrape, job, home, now);
      scrape.Gauge("alerts_pushed", "1 if this daemon takes its alerts to Alertmanager itself.",
                   node.counters().reaches_alertmanager ? 1 : 0);
    }
  });
  return std::move(scrape).Text();
}

}  // namespace gradwatch::daemon

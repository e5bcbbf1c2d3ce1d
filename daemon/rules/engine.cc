#include "daemon/rules/engine.h"

#include <algorithm>
#include <utility>

#include "absl/strings/str_cat.h"
#include "proto/text.h"

namespace gradwatch::daemon {
namespace {

// Ten characters that are easy to read out and to type.
std::string IdFrom(const std::string& text) {
  constexpr std::string_view kAlphabet = "0123456789abcdefghjkmnpqrstvwxyz";
  uint64_t hash = StableHash(text);
  hash = (hash ^ hash >> 32) * 0x9E3779B97F4A7C15;
  std::string id;
  for (int i = 0; i < 10; ++i, hash <<= 5) id += kAlphabet[hash >> 59];
  return id;
}

}  // namespace

Engine::Engine(std::string job, std::string attempt, std::string node)
    : job_(std::move(job)), attempt_(std::move(attempt)), node_(std::move(node)) {
  rules_.push_back(MakeOverflowRule());
  rules_.push_back(MakeGradientRule());
}

void Engine::Relearn(const ClosedStep& step) {
  for (const auto& rule : rules_) {
    if (step.sequence == latest_.sequence + 1) rule->Resolve(step.previous_applied);
    rule->Check(step);
  }
  latest_ = step;
}

void Engine::OnStep(const ClosedStep& step) {
  if (step.sequence == latest_.sequence + 1) Resolve(step.previous_applied);
  const Point before = PointOf(latest_);
  latest_ = step;
  // A process that ends in mid-step was never told the step's number.
  if (!step.finished && step.sequence > 0) {
    latest_.step = before.step + static_cast<int64_t>(step.sequence - before.sequence);
  }
  for (const auto& rule : rules_) {
    if (std::optional<Finding> finding = rule->Check(step)) {
      if (finding->first.sequence == step.sequence) finding->first = PointOf(latest_);
      Raise(*rule, *finding);
    } else if (Incident* open = OpenIncident(*rule);
               open != nullptr && step.sequence >= open->last.sequence + rule->quiet_steps()) {
      Close(*open);
    }
  }
  if (!step.finished && step.origin.ranks.empty()) {
    latest_.sequence = before.sequence;
    latest_.step = before.step;
  }
}

void Engine::Resolve(Applied applied) {
  for (const auto& rule : rules_) {
    if (const std::optional<Finding> finding = rule->Resolve(applied)) Raise(*rule, *finding);
  }
}

void Engine::AmendOrigin(uint64_t sequence, const Origin& origin) {
  for (Incident& incident : incidents_) {
    if (incident.kind != IncidentKind::kOverflow || incident.first.sequence != sequence) continue;
    incident.origin = Combine(incident.origin, origin);
    Touch(incident);
  }
}

void Engine::OnEnd(Applied last_applied) {
  Resolve(last_applied);
  for (Incident& incident : incidents_) {
    if (incident.last.sequence < latest_.sequence) Close(incident);
  }
}

void Engine::CloseAll() {
  for (Incident& incident : incidents_) Close(incident);
}

Incident* Engine::OpenIncident(const Rule& rule) {
  const auto open = std::find_if(incidents_.rbegin(), incidents_.rend(), [&](const Incident& i) {
    return i.open && i.rule == rule.name();
  });
  return open == incidents_.rend() ? nullptr : &*open;
}

void Engine::Raise(const Rule& rule, const Finding& finding) {
  Incident* open = OpenIncident(rule);
  // A worse overflow with a start of its own has an origin of its own, which must not be hidden.
  if (open != nullptr && finding.kind == IncidentKind::kOverflow &&
      finding.severity > open->severity && finding.first.sequence > open->last.sequence) {
    Close(*open);
    open = nullptr;
  }
  Incident& incident = open != nullptr ? *open : Begin(rule, finding);
  incident.last = PointOf(latest_);
  if (finding.severity > incident.severity) {
    incident.kind = finding.kind;
    incident.severity = finding.severity;
    incident.raised = incident.last;
    incident.last_clean_step = finding.last_clean_step;
    incident.evidence = finding.evidence;
    incident.next = finding.next;
  } else if (finding.severity == incident.severity && finding.first == incident.first) {
    incident.evidence = finding.evidence;
    incident.next = finding.next;
  }
  Touch(incident);
}

Incident& Engine::Begin(const Rule& rule, const Finding& finding) {
  const auto alike = [&](const Incident& incident) {
    return incident.rule == rule.name() && incident.severity == finding.severity;
  };
  const size_t limit = finding.severity == Severity::kInfo ? kMaxInfoIncidents : kMaxIncidents;
  if (static_cast<size_t>(std::count_if(incidents_.begin(), incidents_.end(), alike)) >= limit) {
    Incident& last = *std::find_if(incidents_.rbegin(), incidents_.rend(), alike);
    last.open = true;
    return last;
  }
  Incident& incident = incidents_.emplace_back(Incident{finding});
  incident.id = IdFrom(absl::StrCat(job_, "\n", attempt_, "\n", node_, "\n", incidents_.size(), "\n",
                                    finding.first.sequence));
  incident.job = job_;
  incident.attempt = attempt_;
  incident.rule = rule.name();
  incident.raised = PointOf(latest_);
  incident.relative = latest_.relative;
  incident.time = latest_.time;
  return incident;
}

void Engine::Close(Incident& incident) {
  if (std::exchange(incident.open, false)) Touch(incident);
}

}  // namespace gradwatch::daemon

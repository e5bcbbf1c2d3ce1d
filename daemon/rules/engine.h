#pragma once

#include <cstddef>
#include <memory>
#include <set>
#include <span>
#include <string>
#include <vector>

#include "daemon/merge/step.h"
#include "daemon/rules/incident.h"
#include "daemon/rules/rule.h"

namespace gradwatch::daemon {

// Runs the rules over one attempt, and turns their findings into incidents: one for each episode,
// which opens, may escalate, and closes itself.
class Engine {
 public:
  // Past these, a new episode reopens the rule's last incident of the same severity.
  static constexpr size_t kMaxIncidents = 1000;
  static constexpr size_t kMaxInfoIncidents = 100;

  // `node` tells this daemon's incidents from those that other nodes raise for the same attempt.
  Engine(std::string job, std::string attempt, std::string node);

  // After a restart: takes the stored incidents back, then the stored steps, which raise nothing.
  void Restore(std::vector<Incident> incidents) { incidents_ = std::move(incidents); }
  void Relearn(const ClosedStep& step);

  void OnStep(const ClosedStep& step);

  // A rank's record has come after its step closed.
  void AmendOrigin(uint64_t sequence, const Origin& origin);

  // The ranks have said goodbye. Incidents that the last step was still part of stay open.
  void OnEnd(Applied last_applied);

  // A later attempt of the job has begun, so nothing here needs anyone's attention any more.
  void CloseAll();

  std::span<const Incident> incidents() const { return incidents_; }

  // The positions of the incidents that have changed since the last call.
  std::set<size_t> TakeChanged() { return std::exchange(changed_, {}); }

 private:
  Incident* OpenIncident(const Rule& rule);
  void Resolve(Applied applied);
  void Raise(const Rule& rule, const Finding& finding);
  Incident& Begin(const Rule& rule, const Finding& finding);
  void Close(Incident& incident);
  void Touch(const Incident& incident) { changed_.insert(&incident - incidents_.data()); }

  const std::string job_;
  const std::string attempt_;
  const std::string node_;
  std::vector<std::unique_ptr<Rule>> rules_;
  StepRow latest_;
  std::vector<Incident> incidents_;
  std::set<size_t> changed_;
};

}  // namespace gradwatch::daemon

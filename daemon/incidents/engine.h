#pragma once

#include <cstddef>
#include <map>
#include <memory>
#include <set>
#include <span>
#include <string>
#include <vector>

#include "daemon/incidents/checkpoints.h"
#include "daemon/incidents/incident.h"
#include "daemon/incidents/rule.h"
#include "daemon/incidents/safe_step.h"
#include "daemon/merge/step.h"

namespace gradwatch::daemon {

// What the user has said about kinds of incident.
struct Overrides {
  std::map<IncidentKind, Severity> severities;  // In place of `warning` and `critical`.
  std::set<IncidentKind> silenced;
};

// Runs rules over one attempt, and turns their answers into incidents: one for each episode, which
// opens, may escalate, and closes when its rule has seen it clear. It reads no clock.
class Engine {
 public:
  // For each rule and severity. Past these, a new episode reopens the last incident of its sort.
  static constexpr size_t kMaxIncidents = 1000;
  static constexpr size_t kMaxInfoIncidents = 100;

  struct Subject {
    std::string job;
    std::string attempt;
    std::string owner;
    PastSource past;
    CheckpointSource checkpoints = nullptr;
  };

  Engine(Subject subject, std::vector<std::unique_ptr<Rule>> rules, Overrides overrides);

  // After a restart: takes the stored incidents back, then the stored steps, which raise nothing.
  void Restore(std::vector<Incident> incidents);
  void Relearn(const ClosedStep& step);

  // Before the attempt's first step, in this order: what it inherits, the steps that it descends
  // from, and the point that it is checked against.
  void Inherit();
  void Learn(const ClosedStep& ancestors_step);
  void Resume(const Resumption& resumption);

  void OnStep(const ClosedStep& step);
  void OnTime(const Roster& roster, Seconds now, double wall_time);

  // A rank's record has come after its step closed.
  void AmendOrigin(int64_t sequence, const Origin& origin);

  // It may come before its step has closed.
  void NoteRerun(const Rerun& rerun);

  // Checkpoints come and go. Returns whether any incident's named checkpoint has changed.
  bool ReviewCheckpoints();

  // No later finding can give a safe step before this sequence.
  int64_t Horizon() const;

  // The last sound step, if a rule sees trouble that it is not yet sure of.
  std::optional<int64_t> Suspect() const;

  // The attempt is over. An incident has healed if any step since its last finding was clear. A
  // critical, harmful incident still needs its rule's full number of clear steps.
  void OnEnd(Applied last_applied);

  // A later attempt of the job has begun, so nothing here needs anyone's attention any more.
  void CloseAll();

  // Brings every incident's safe step up to date. Returns the positions of the incidents that have
  // changed since the last call.
  std::set<size_t> Settle();

  std::span<const Incident> incidents() const { return incidents_; }
  std::vector<Measure> measures() const;
  std::vector<std::string_view> unseen() const;
  std::vector<std::string> TakeNotices(bool ended);

 private:
  struct Slot {
    std::unique_ptr<Rule> rule;
    std::optional<size_t> open;  // The position of the rule's open incident.
    int64_t clear_steps = 0;     // Since that incident's last finding.
    // The slot whose incident took this rule's finding, until this rule is clear again.
    Slot* joined = nullptr;
  };

  Slot* SlotOf(const Incident& incident);
  void CarryOn(const ClosedStep& first);
  size_t Add(Incident incident, const StepRow& at);
  void HoldOpenWhatIsJoined(Slot& slot, const Answer& answer);
  Slot* EpisodeToJoin(const Slot& slot, const Finding& finding);
  void Resolve(Applied applied);
  void NoteSpike(const Slot& slot, const ClosedStep& step);
  void Raise(Slot& slot, Finding finding, const StepRow& at);
  void Join(Slot& other, const Finding& finding, const StepRow& at);
  std::optional<size_t> ExtendSeries(const Rule& rule, const Finding& finding, const StepRow& at);
  size_t Begin(const Rule& rule, const Finding& finding, const StepRow& at);
  void Revise(Incident& incident, Finding finding, const StepRow& at);
  void Close(Slot& slot, bool healed);

  const Subject subject_;
  const Overrides overrides_;
  std::vector<Slot> slots_;
  std::optional<StepRow> latest_;
  std::vector<Incident> incidents_;
  Past past_;  // Empty before Inherit.
  std::set<size_t> changed_;
  std::map<int64_t, Rerun> reruns_;  // The latest few, by sequence.
};

}  // namespace gradwatch::daemon

#pragma once

#include <optional>
#include <string_view>
#include <variant>
#include <vector>

#include "daemon/incidents/incident.h"
#include "daemon/incidents/resumption.h"
#include "daemon/merge/step.h"

namespace gradwatch::daemon {

// The rule could not look: what it needs was not measured. An open incident stays open.
struct Unknown {};
// The rule has looked, and all is well. Only this closes an incident.
struct Clear {};
// A finding opens the rule's incident, or extends it to this step.
using Answer = std::variant<Unknown, Clear, Finding>;

inline Point PointOf(const StepRow& step) { return {step.sequence, step.step}; }

// The step that the job is in: the one after `latest`.
inline Point PointAfter(const std::optional<StepRow>& latest) {
  return latest ? Point{latest->sequence + 1, latest->step + 1} : Point{};
}

inline std::optional<Point> PointOf(const std::optional<StepRow>& step) {
  return step ? std::optional(PointOf(*step)) : std::nullopt;
}

inline std::optional<Point> PointBefore(Point point) {
  if (point.sequence == 0) return std::nullopt;
  return Point{point.sequence - 1, point.step - 1};
}

// A `before` as a sequence. With no `before`, the last sound weights are those that the attempt
// began with.
inline int64_t SequenceOf(const std::optional<Point>& before) {
  return before ? before->sequence : -1;
}

// What a rule has last measured, for /metrics.
struct Measure {
  const char* name;
  const char* help;
  std::optional<double> value;
};

// A state machine over an attempt's closed steps. Its state is a function of those steps, so
// a daemon that restarts gets it back by showing the rule the stored steps again. A step from the
// store's older rows, or from a log, has no tensors.
class Rule {
 public:
  static constexpr int64_t kClearSteps = 10;
  static constexpr int64_t kNoReach = INT64_MAX;

  virtual ~Rule() = default;

  // Stored with its incidents. A rule has one open incident at most.
  virtual std::string_view name() const = 0;

  // Whether it is first shown the steps of the attempts that this one descends from. A rule about
  // ranks, machines or single readings starts afresh.
  virtual bool inherits() const { return true; }

  // The earliest `before` that a later finding could have, as a sequence.
  virtual int64_t reach() const { return kNoReach; }

  // Like reach(), for a finding that is likely but not yet sure. No later checkpoint is called
  // safe.
  virtual std::optional<int64_t> suspects() const { return std::nullopt; }

  // Before the first step, if the attempt goes on from an earlier one.
  virtual void Resume(const Resumption& /*resumption*/) {}

  // Before the first step, if the attempt goes on from weights that this rule had found harmed.
  virtual void Inherit(const Incident& /*harm*/) {}

  // After the daemon's restart: the rule's incident is open, and began before the steps that the
  // rule will see.
  virtual void Recall(const Incident& /*open*/) {}

  virtual Answer Check(const ClosedStep& /*step*/) { return Unknown{}; }

  // How many clear steps since the last finding close the incident.
  virtual int64_t clear_steps() const { return kClearSteps; }

  // What became of the last step's update, which is known only after that step has closed. A
  // finding revises the open incident.
  virtual std::optional<Finding> Resolve(Applied /*applied*/) { return std::nullopt; }

  virtual std::vector<Measure> measures() const { return {}; }

  // What the rule cannot judge in this job, as "what: why". Or nothing.
  virtual std::string_view unseen() const { return ""; }

  // A line for the daemon's log, which the rule gives once. Or nothing. The rule is asked after
  // each step, and when the attempt has `ended`.
  virtual std::string TakeNotice(bool /*ended*/) { return ""; }

  // What the rule would have said had the attempt not ended so soon. Asked only if all seems well.
  virtual std::optional<Finding> AtEnd() const { return std::nullopt; }

  // For a rule that looks at the ranks and the clock. One clear answer closes its incident.
  virtual Answer CheckTime(const Roster& /*roster*/, const std::optional<StepRow>& /*latest*/,
                           Seconds /*now*/) {
    return Unknown{};
  }
};

}  // namespace gradwatch::daemon

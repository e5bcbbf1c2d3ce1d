#pragma once

#include <memory>
#include <optional>
#include <string_view>

#include "daemon/merge/step.h"
#include "daemon/rules/incident.h"

namespace gradwatch::daemon {

inline Point PointOf(const StepRow& step) { return {step.sequence, step.step}; }

// A state machine over an attempt's closed steps. Its state is a function of those steps alone, so
// a daemon that restarts gets it back by showing the rule the stored steps again.
class Rule {
 public:
  virtual ~Rule() = default;

  // Stored with its incidents. A rule has one open incident at most.
  virtual std::string_view name() const = 0;

  // The incident closes after this many steps with no finding.
  virtual uint64_t quiet_steps() const = 0;

  // A finding opens the rule's incident, or extends it to this step.
  virtual std::optional<Finding> Check(const ClosedStep& step) = 0;

  // What became of the last step's update, which is known only after that step has closed. A
  // finding revises the open incident.
  virtual std::optional<Finding> Resolve(Applied /*applied*/) { return std::nullopt; }
};

std::unique_ptr<Rule> MakeOverflowRule();
std::unique_ptr<Rule> MakeGradientRule();

}  // namespace gradwatch::daemon

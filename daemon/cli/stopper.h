#pragma once

#include <sys/types.h>

#include <map>
#include <optional>
#include <set>
#include <string>

#include "base/clock.h"
#include "daemon/live/node.h"

namespace gradwatch::daemon {

// Ends the command of `gradwatch run --stop-on`, and all that it has started.
class Stopper {
 public:
  // Long enough, in a fast job, for the incident's step to have come from every rank.
  static constexpr Seconds kDelay = 0.1;
  static constexpr Seconds kForItself = 30;  // For a job that will stop itself, or is in a rerun.
  static constexpr Seconds kForTerm = 10;    // Between SIGTERM and SIGKILL.

  explicit Stopper(Severity least) : least_(least) {}

  // Returns whether it is time to stop the command.
  bool Look(const Node& node, Seconds now);

  // The headline of the incident that called for a stop, if one has.
  const std::optional<std::string>& reason() const { return reason_; }

  // Call it at each tick from then on. Returns whether any of the processes is left.
  bool End(std::set<pid_t> roots, Seconds now);

 private:
  const Severity least_;
  std::optional<std::string> reason_;
  Seconds since_ = 0;
  std::optional<Seconds> told_at_;
  std::set<pid_t> harmed_;  // Ranks with harmed weights, which a signal could make them save.
  std::map<pid_t, std::string> processes_;  // With their start times, since ids are used again.
};

}  // namespace gradwatch::daemon

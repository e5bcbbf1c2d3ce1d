#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <vector>

#include "daemon/live/attempt.h"

namespace gradwatch::daemon {

// An incident stays active this long after its last finding, so that no scrape can miss it.
inline constexpr Seconds kIncidentHold = 5 * 60;

// One owner's job, with those of its attempts that are in memory. The Node's lock guards it.
class Job {
 public:
  struct Totals {
    uint64_t steps = 0;
    uint64_t overflow_steps = 0;
    uint64_t partial_steps = 0;
    uint64_t dropped = 0;

    void Add(const Attempt& attempt);
  };

  // What tells it from other jobs. A name has no line break.
  static std::string KeyOf(const std::string& name, const std::string& owner) {
    return owner.empty() ? name : name + "\n" + owner;
  }

  Attempt& Add(std::unique_ptr<Attempt> attempt);
  void Forget(const std::function<bool(const Attempt&)>& unwanted);

  // Oldest first.
  const std::vector<std::unique_ptr<Attempt>>& attempts() const { return attempts_; }
  const Attempt* Find(const std::string& name) const;  // Or null.

  // The totals include the attempts that have been forgotten.
  Totals totals() const;

  // The latest active incident of each kind and severity. A quick restart must not hide a failure,
  // so each of the last few attempts keeps its own critical incidents.
  std::vector<const Incident*> ActiveIncidents(Seconds now) const;

 private:
  std::vector<std::unique_ptr<Attempt>> attempts_;
  Totals forgotten_;
};

}  // namespace gradwatch::daemon

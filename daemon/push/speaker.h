// Every node of a job raises most incidents, and one of them is to report each.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "daemon/archive/bucket.h"
#include "daemon/live/attempt.h"

namespace gradwatch::daemon {

// Whether this node reports the incident, going only by what its own ranks know. Where the ranks
// cannot tell, several nodes answer yes.
bool SpeaksAlone(const Incident& incident, const Attempt& attempt);

// Settles through the archive which node reports an incident. Each node leaves a claim, and waits
// for the others' claims. The best node then leaves a mark, for nodes that come late. If it leaves
// no mark, the next best takes its place.
class Election {
 public:
  enum class Result : uint8_t { kOpen, kWon, kBeaten, kLost };

  // A node that has nobody to tell is not to win over one that `has_listeners`. Of equal claims,
  // that of rank 0's node wins, since it archives its tensors anyway.
  Election(const Incident& incident, const Attempt& attempt, bool has_listeners);

  // Takes the next step. After kOpen and kBeaten, call again when `pause` has passed.
  absl::StatusOr<Result> Go(Bucket& bucket);
  Seconds pause() const { return pause_; }

 private:
  bool IsReported(const std::vector<std::string>& names) const;

  std::string folder_, node_, severity_, claim_;
  size_t round_ = 0;
  Seconds pause_;
};

}  // namespace gradwatch::daemon

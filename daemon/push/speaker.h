// Every node of a job raises most incidents, and one of them is to report each.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "daemon/archive/bucket.h"
#include "daemon/live/attempt.h"

namespace gradwatch::daemon {

// Whether it is this node, going only by what its own ranks know. Where they cannot tell, several
// nodes answer yes.
bool SpeaksAlone(const Incident& incident, const Attempt& attempt);

// Settles it through the archive. Each node leaves a claim, and waits for the others'. The best
// then leaves a mark, for those that come late. If it does not, the next best takes its place.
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

#pragma once

#include <cstddef>
#include <cstdint>
#include <vector>

#include "daemon/live/attempt.h"
#include "proto/records.h"

namespace gradwatch::daemon {

// The way back to the job: what one stream has yet to hear of its attempt's incidents.
class IncidentFeed {
 public:
  static constexpr size_t kMaxNewsInAck = 32;

  // Under the Node's lock.
  Ack Tell(Attempt& attempt, bool what_to_keep);

 private:
  uint64_t revision_ = 0;
  bool told_file_ = false;
  std::vector<uint64_t> told_;  // For each incident, a hash of what mattered in it when last told.
};

}  // namespace gradwatch::daemon

// What the store keeps, and what goes first when it is full.
#pragma once

#include <cstdint>
#include <vector>

#include "daemon/incidents/incident.h"
#include "daemon/store/attempt_row.h"
#include "daemon/store/record_file.h"
#include "daemon/store/sqlite.h"

namespace gradwatch::daemon {

inline constexpr uint64_t kFlightSteps = 100;
inline constexpr uint64_t kStepsAfterIncident = 10;

// More than a flight record, since a rule may take a few steps to be sure of an onset.
inline constexpr uint64_t kRingSteps = 128;

// Each stride divides the next, and 100, at which parameters are read, is among them.
inline uint64_t NextStride(uint64_t stride) { return stride < 25 ? stride * 5 : stride * 2; }

// Keeps the records of the steps before an incident, and a few after, from being thinned.
void KeepFlightRecord(Database& database, int64_t attempt, const Incident& incident);

// See Store::Thin. Widens the attempt's stride when its history has grown too long.
uint64_t ThinRecords(Database& database, RecordFile& file, AttemptRow& attempt, uint64_t from,
                     uint64_t bytes_per_step, uint64_t max_store_bytes);

struct Evicted {
  uint64_t bytes_left = 0;
  bool any = false;
  std::vector<int64_t> attempts;  // The attempts that were deleted whole.
};

// Deletes the least valuable data until the store fits. Running attempts keep what they cannot do
// without, and all else gets half of `max_bytes` at least, so a small cap may be exceeded.
Evicted EvictDownTo(Database& database, RecordFile& file, uint64_t max_bytes);

}  // namespace gradwatch::daemon

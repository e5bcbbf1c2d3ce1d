#pragma once

#include <atomic>
#include <cstdint>

namespace gradwatch::daemon {

// The daemon's counts of its own work, which any thread may add to. metrics.cc describes each.
struct Counters {
  using Count = std::atomic<uint64_t>;

  Count streams = 0;
  Count streams_refused = 0;
  Count batches_slowed = 0;
  Count summaries = 0;
  Count pushes = 0;
  Count push_failures = 0;
  Count pushes_dropped = 0;
  Count archive_writes = 0;
  Count archive_failures = 0;
  std::atomic<bool> has_archive = false;
  std::atomic<bool> archive_fails = false;
  std::atomic<bool> reaches_alertmanager = false;
};

}  // namespace gradwatch::daemon

#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <deque>
#include <string>
#include <vector>

namespace gradwatch::shim {

// Encoded steps that wait for the daemon. The sender thread owns it. When it is full, the oldest
// step of the least worth goes, so the evidence of a fault outlives a daemon outage.
class Outbox {
 public:
  enum class Worth : uint8_t {
    kRoutine,
    kEpisode,       // A bad step after the first, or the one that says how the episode ended.
    kFirstSkipped,  // The first bad step of an episode that a loss scaler handles.
    kFirstBad,      // Never gives way, like the attempt's first step: the newcomer is dropped.
  };

  explicit Outbox(size_t max_bytes) : max_bytes_(max_bytes) {}

  void Push(std::string step, Worth worth);

  // Removes the oldest steps, up to `max_bytes` of them but at least one.
  std::vector<std::string> Take(size_t max_bytes);

  bool empty() const { return bytes_ == 0; }
  size_t bytes() const { return bytes_; }
  uint64_t dropped() const { return dropped_; }

 private:
  struct Entry {
    uint64_t arrival;
    std::string step;

    size_t bytes() const { return sizeof(Entry) + step.size(); }
  };

  void DropOne();

  const size_t max_bytes_;
  std::array<std::deque<Entry>, 4> by_worth_;
  size_t bytes_ = 0;
  uint64_t arrivals_ = 0;
  uint64_t dropped_ = 0;
};

}  // namespace gradwatch::shim

#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "proto/records.h"

namespace gradwatch::shim {

enum class StopOn : uint8_t { kWarning = 1, kCritical, kNever };

// The incidents that the daemon has told this rank of, each as JSON. The Rank owns it, and calls it
// under its lock. Past kMaxIncidents, the oldest is forgotten.
class Incidents {
 public:
  static constexpr size_t kMaxIncidents = 10'000;
  static constexpr size_t kMaxFresh = 256;

  explicit Incidents(StopOn stop_on) : stop_on_(stop_on) {}

  void Read(std::vector<News> mail);

  std::vector<std::string> All() const;

  // The warnings and critical incidents that are new since the last call, or have become worse.
  std::vector<std::string> TakeFresh();

  const std::optional<std::string>& reason_to_stop() const { return reason_to_stop_; }

  // Whether a spike is under way, which may yet prove to have harmed the weights.
  bool InDoubt() const;

 private:
  struct Known {
    News news;
    int severity = 0;  // Numbered as StopOn is.
  };

  const StopOn stop_on_;
  std::vector<Known> known_;
  std::vector<std::string> fresh_;
  std::optional<std::string> reason_to_stop_;
};

}  // namespace gradwatch::shim

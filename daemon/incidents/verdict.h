// The one place that says, in a word, how an attempt is doing.
#pragma once

#include <cstdint>
#include <span>
#include <string_view>

#include "daemon/incidents/incident.h"

namespace gradwatch::daemon {

// How an attempt has ended, as far as its ranks have said. kUnheard is never stored: it is what
// kNotYet means once no daemon is listening.
enum class End : uint8_t { kNotYet, kClean, kCutShort, kUnheard };

// From best to worst. Where several apply, the worst stands.
enum class Verdict : uint8_t {
  kNoData,
  kHealthy,
  kFinished,
  kInterrupted,
  kUnsure,
  kRecovered,
  kUnwatched,
  kStalled,
  kNotLearning,
  kCrashed,
  kDiverged
};
inline constexpr std::string_view kVerdictNames[] = {
    "no data",   "healthy", "finished",     "interrupted", "unsure",  "recovered",
    "unwatched", "stalled", "not learning", "crashed",     "diverged"};
inline std::string_view NameOf(Verdict value) { return kVerdictNames[static_cast<int>(value)]; }

// `next_sequence` is that of the step after the attempt's last.
Verdict VerdictOf(std::span<const Incident> incidents, uint64_t next_sequence, End end);

}  // namespace gradwatch::daemon

#pragma once

#include <algorithm>
#include <compare>
#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <tuple>
#include <vector>

#include "daemon/incidents/kinds.h"
#include "daemon/merge/origin.h"
#include "daemon/merge/spike.h"

namespace gradwatch::daemon {

enum class Severity : uint8_t { kInfo, kWarning, kCritical };
inline constexpr std::string_view kSeverityNames[] = {"info", "warning", "critical"};
inline std::string_view NameOf(Severity value) { return kSeverityNames[static_cast<int>(value)]; }

// A step by both its numbers: the trainer's, which is only a label for people, and the sequence,
// which only rises. The steps that an attempt has inherited count back from -1.
struct Point {
  static constexpr int64_t kNoStep = INT64_MIN;

  int64_t sequence = 0;
  int64_t step = 0;

  auto operator<=>(const Point&) const = default;  // NOLINT(modernize-use-nullptr)
};

// What a rule has to say about the episode that it is in. It knows nothing of other episodes, so it
// names no step to restart from: see safe_step.h.
struct Finding {
  IncidentKind kind{};
  Severity severity = Severity::kInfo;
  Point first;
  // The last step whose resulting weights the episode has not touched. Empty if the rule saw none.
  std::optional<Point> before;
  bool harmful = false;  // The weights after later steps may be damaged.
  bool needs_restart = false;
  std::optional<double> baseline;  // The rule's measure before the episode.
  Origin origin;
  std::string began;  // Empty if the origin says it.
  std::string evidence;
  std::string advice;  // With a restart, it goes on from "restart from step 5 or earlier, ".
  std::optional<int64_t> crossed;  // When its measure passed its limit, if that was after `first`.

  bool operator==(const Finding&) const = default;
};

// The latest step whose resulting weights can be trusted.
struct SafeStep {
  std::optional<int64_t> step;  // Empty if none is known.
  std::string attempt;          // Empty unless the step is an earlier attempt's.
  int64_t sequence = -1;

  bool operator==(const SafeStep&) const = default;
};

// The checkpoint that an incident's advice gives.
struct NamedCheckpoint {
  std::string path;
  int64_t step = 0;
  bool checked = true;  // False if its files could not be compared with a seal.

  bool operator==(const NamedCheckpoint&) const = default;
};

// A warning that led up to a critical incident.
struct Precursor {
  std::string id;
  IncidentKind kind{};
  Point first;
  Origin origin;
  uint32_t spikes = 1;

  bool operator==(const Precursor&) const = default;
};

// One episode of one attempt, or a series of spikes. If it began in an earlier attempt, `first` and
// `raised` keep their step numbers, and have the sequence 0.
struct Incident : Finding {
  std::string id;
  std::string job;
  std::string attempt;
  std::string rule;
  Point raised;  // When it reached its severity.
  Point last;
  // More than 1 in a series. `before` and `evidence` are then those of the latest spike.
  uint32_t spikes = 1;
  Point latest;                // Where the latest spike began.
  std::vector<Spike> origins;  // Of its first spike and its latest ones. See spikes.h.
  bool open = true;
  bool healed = false;  // Its rule has seen it clear. A restart closes it, but does not heal it.
  bool relative = false;
  double time = 0;         // When it was first raised, in seconds since 1970.
  double raised_time = 0;  // When it reached its severity. 0 if that is not known.

  double last_time = 0;        // When its last finding came. 0 if that is not known.
  std::optional<Rerun> rerun;  // Of its first step.
  std::string continues;       // The id of the earlier attempt's incident that it carries on.
  int64_t holds_until = -1;    // Steps up to this sequence do not heal it.
  // Whether this is the same episode as the incident `continues`, and so has that incident's first
  // step. Otherwise this incident only follows from that incident.
  bool same_episode = false;

  // Whether the weights may still be damaged.
  bool stands() const { return harmful && !healed; }

  // Whether it only stands because steps were missed, and nothing is known against the weights.
  bool is_doubt() const { return FamilyOf(kind) == Family::kBlind && !needs_restart; }

  bool HasId(const std::string& wanted) const {
    return !wanted.empty() && (id == wanted || std::ranges::count(other_ids, wanted) > 0);
  }

  // Whether spikes have kept coming.
  bool recurs() const { return spikes >= 3; }

  // Whether ending the job is an answer to it. Waiting for ranks, and being blind, are not faults
  // of the training.
  bool stops() const {
    return open && severity != Severity::kInfo && FamilyOf(kind) != Family::kHalt &&
           FamilyOf(kind) != Family::kBlind;
  }

  // Whether its advice speaks of a restart.
  bool may_need_checkpoint() const { return after_harm || (!healed && (needs_restart || harmful)); }

  // Whether it says that the job has died, and not only that it waits.
  bool ends_job() const { return InfoOf(kind).claim == Claim::kFirstToRaise; }

  // Of an attempt's incidents, the greatest is shown first. A crash on no known rank only follows
  // from something else.
  std::tuple<Severity, bool, bool> weight() const {
    return {severity, open, kind != IncidentKind::kCrash || !origin.ranks.empty()};
  }

  bool awaits_rerun() const { return rerun && rerun->outcome == Rerun::Outcome::kPending; }

  // These are not stored.
  std::string owner;        // Its attempt's.
  SafeStep safe;            // From MarkSafeSteps. Every view and message gives this.
  bool after_harm = false;  // From MarkSafeSteps: an earlier incident calls for a restart.
  std::vector<Precursor> precursors;  // From MarkSafeSteps.
  // From MarkSafeSteps: what this incident's spikes and the attempt's other spikes have in common.
  std::string shared_note;
  std::optional<NamedCheckpoint> checkpoint;  // From NameCheckpoint.
  bool awaits_checkpoint = false;      // From NameCheckpoint: the files are still being looked at.
  std::vector<std::string> other_ids;  // Other nodes' ids for it, once their stores are merged.

  bool operator==(const Incident&) const = default;
};

// Ten characters that are easy to read out and to type.
std::string IncidentId(const std::string& text);

// Of the incidents that a job's nodes raise for one episode, the incident with the lowest
// precedence has the best claim to the origin.
double Precedence(const Incident& incident);

// The same order, as a number that is not negative and can be part of a name.
int64_t WholePrecedence(const Incident& incident);

}  // namespace gradwatch::daemon

#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "proto/records.h"

namespace gradwatch::shim {

// What became of the step before, as far as the host can tell without asking the device.
enum class Outcome : uint8_t {
  kUnknown,
  kApplied,
  kSkipped,
  kAppliedUnlessOverflow,  // A fused optimizer decides on the device.
};

// One value that the job has noted, as text. A list has one text for each item, unless it was cut.
struct Note {
  std::string name;
  std::vector<std::string> values;
  std::optional<uint32_t> length;  // Of a list.
};

// What sets an observation apart from the others of its tensor.
enum class Tag : uint8_t {
  kNone,
  kEvaluation,  // Of a pass that is not training.
  kSecondRun,   // Of activation checkpointing.
  kEarlier,     // It belongs to the step before.
};

struct GivenScalar {
  uint32_t tensor;
  double value;
  bool earlier;
};

// What the trainer says about a step.
struct StepFacts {
  std::optional<int64_t> step;
  std::optional<double> learning_rate;
  bool has_loss_scale = false;
  bool guarded = false;
  Outcome previous = Outcome::kUnknown;
  bool updated = false;  // The weights were updated before they could be read.
  Objective objective = Objective::kUnknown;
  std::optional<Obstacles> obstacles;
  std::vector<Note> notes;
  uint32_t random = 0;
  std::vector<double> rates;
  bool state_read = false;
  std::string resumed_from;
  bool apart = false;
  std::vector<GivenScalar> scalars;  // Those that the host has.
  bool audited = false;
  bool names_rows = true;  // The first dimension of a module's output is the caller's batch.
};

struct StepCount {
  uint64_t steps = 0;  // That have ended.
  int64_t number = 0;  // The job's number for the last of them.
};

// The host's half of a step: what each row of the device's Frame is.
struct Plan {
  struct Entry {
    uint32_t tensor;
    DType dtype;
    bool scaled;
    bool quiet;
    bool histogram = false;  // This row and the next few hold one histogram.
    bool replayed = false;   // It is empty unless its graph ran in this step.
    bool discarded = false;  // Of a pass that the loop abandoned.
    uint32_t leading = 0;
    bool after_code = false;
    Tag tag = Tag::kNone;
    uint32_t samples = 0;    // How many samples' sizes the next rows hold.
    bool has_sizes = false;  // This row holds samples' sizes.
  };

  std::vector<Entry> rows;
  size_t transient_rows = 0;      // The rest were read at the vote, or after it.
  size_t unconditional_rows = 0;  // The rest are filled only if the tally CallsForWeights.
  std::vector<uint32_t> absent;   // Expected and not seen, unless a replay observed them.
  uint32_t lost_observations = 0;
  StepFacts facts;
  bool finished = true;    // False if the process is ending in the middle of the step.
  bool abandoned = false;  // Not finished, because the loop dropped the batch.
  bool captured = false;   // In a CUDA graph, so it serves every replay.
  std::optional<uint64_t> first_sequence;
  std::optional<double> voted_at;  // If the host has waited for the vote.
};

// A rank's progress through a step, in the one word that the device hands back.
struct Mark {
  static uint64_t Pack(Stage stage, bool saw_backward, uint32_t observations) {
    return uint64_t{observations} << 32 | (saw_backward ? 0x100 : 0) | static_cast<uint64_t>(stage);
  }

  static void Unpack(uint64_t mark, Heartbeat& into) {
    into.stage = static_cast<Stage>(mark & 0xFF);
    into.observations = static_cast<uint32_t>(mark >> 32);
    into.saw_backward = (mark & 0x100) != 0;
  }
};

}  // namespace gradwatch::shim

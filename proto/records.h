// The wire's messages as plain values, so that only the two ends of the stream need protobuf's
// headers. gradwatch/v1/ingest.proto says what each field means; enum values match it.
#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <tuple>
#include <vector>

#include "base/seal.h"
#include "base/text.h"
#include "kernels/summary.h"
#include "kernels/tensor_view.h"
#include "kernels/update.h"
#include "proto/kinds.h"

namespace gradwatch {

inline constexpr uint32_t kWireVersion = 1;

// The exit status of a job that was stopped for an incident.
inline constexpr int kStopStatus = 93;

// The shim keeps within these limits and kMaxNameBytes, and the daemon refuses what exceeds them.
inline constexpr size_t kMaxTensors = 1 << 18;  // In a rank's catalog, all kinds together.
inline constexpr uint32_t kMaxWorldSize = 1 << 20;
inline constexpr uint64_t kMaxSequence = uint64_t{1} << 53;
inline constexpr size_t kMaxNoteBytes = 1024;  // In one step.
inline constexpr size_t kMaxPathBytes = 4096;
inline constexpr size_t kMaxRemarks = 256;       // Checkpoints in one batch, and reruns.
inline constexpr size_t kMaxCheckpoints = 1000;  // Of an attempt.
inline constexpr size_t kMaxRates = 64;
inline constexpr size_t kMaxUnseen = 16;
inline constexpr size_t kMaxScalars = 256;  // Names, on a rank.
inline constexpr size_t kMaxScalarNameBytes = 128;
inline constexpr size_t kMaxRareNotes = 8;
inline constexpr size_t kMaxMessageBytes = size_t{16} << 20;

enum class Phase : uint8_t { kUnknown, kParameter, kForward, kLoss, kBackward, kReduced };
// What a rank's claim to the origin rests on, best first. The wire calls it Evidence.
enum class Basis : uint8_t { kUnknown, kParameter, kMade, kOwnGradient, kReceived, kReduced };
enum class Applied : uint8_t { kUnknown, kYes, kNo };
enum class Stage : uint8_t { kBetweenSteps, kForward, kBackward, kVote };
enum class Objective : uint8_t { kUnknown, kMinimize, kOther, kLikelyOther, kMoving };

inline constexpr std::string_view kPhaseNames[] = {"unknown", "parameter", "forward",
                                                   "loss",    "backward",  "reduced"};
inline constexpr std::string_view kDTypeNames[] = {"float32", "bfloat16",      "float16",
                                                   "float64", "float8_e4m3fn", "float8_e5m2"};

inline std::string_view NameOf(Phase phase) { return kPhaseNames[static_cast<int>(phase)]; }
inline std::string_view NameOf(DType dtype) { return kDTypeNames[static_cast<int>(dtype)]; }

struct Hello {
  std::string job;
  std::string attempt;
  std::string key;
  uint32_t rank = 0;
  uint32_t world_size = 1;
  uint32_t local_ranks = 1;
  std::string host;
  std::string device;
  uint32_t pid = 0;
  std::string owner;
};

// An entry of a rank's catalog, which lists the tensors that it reports. Its position is its id.
struct TensorInfo {
  std::string name;
  Kind kind = Kind::kUnknown;
  uint32_t owner = 0;
  uint32_t copies = 1;
  bool data_parallel = false;
  bool scattered = false;
  bool may_differ = false;
  bool dense = false;
  bool frozen = false;  // A parameter that is not trained. This is not on the wire.

  bool operator==(const TensorInfo&) const = default;
};

// The name of what enters the model as a whole.
inline constexpr std::string_view kModelInput = "input";

// Before a module's name, in an origin that lies between two observed modules.
inline constexpr std::string_view kInputOf = "the input of ";

// Like kInputOf, where only the module before the origin is known.
inline constexpr std::string_view kOutputOf = "the output of ";

// A module's outputs are named "module[key]" when it has several.
inline std::string_view ModuleOf(std::string_view output) {
  return output.ends_with(']') ? output.substr(0, output.find('[')) : output;
}

struct Observation {
  uint32_t tensor = 0;
  DType dtype = DType::kFloat32;
  bool scaled = false;  // As stored. The Summary is unscaled either way.
  Summary summary;
  bool known_dtype = true;  // False for a type from a later release; `dtype` then means nothing.
  uint32_t leading = 0;     // The size of its first dimension, if known. This is not on the wire.
  // For a module's output: code that is not observed may make or share the module's input. This
  // is not on the wire.
  bool after_code = false;
};

struct ExponentCounts {
  uint32_t tensor = 0;
  int first_exponent = 0;
  std::vector<uint64_t> counts;
};

struct Update {
  uint32_t tensor = 0;
  UpdateSums sums;
};

struct Obstacles {
  std::vector<uint32_t> no_optimizer;
  std::vector<uint32_t> zero_rate;
  std::vector<uint32_t> indirect;
};

struct Vote {
  uint32_t voters = 0;
  uint32_t bad_gradient = 0;
  uint32_t bad_loss = 0;
  uint32_t holds_origin = 0;
  uint32_t unmeasured = 0;
  std::optional<double> grad_norm;
  std::optional<double> loss;
  bool data_parallel_mismatch = false;
  bool other_copies_mismatch = false;
  uint32_t unchecked = 0;
  uint32_t unheard = 0;
  std::optional<uint32_t> origin_rank;
  bool stops = false;

  bool nonfinite() const { return bad_gradient > 0 || bad_loss > 0; }

  // Whether the two mismatches mean anything. NaN has many bit patterns, and a collective need not
  // give every rank the same one.
  bool compared_copies() const { return unmeasured == 0 && unchecked == 0 && bad_gradient == 0; }
};

// Where in the step's data an origin lies.
struct BatchPlace {
  std::optional<uint32_t> micro_batch;
  uint32_t micro_batches = 0;
  std::optional<uint32_t> sample;
  std::string notes;

  bool operator==(const BatchPlace&) const = default;
};

struct RankOrigin {
  Basis basis = Basis::kUnknown;
  Phase phase = Phase::kUnknown;
  std::string tensor;
  uint32_t order = 0;
  uint64_t nan = 0;
  uint64_t inf = 0;
  BatchPlace batch;
  bool or_beside = false;  // The origin may also be in code around the module's input.
};

struct RareNote {
  std::string text;
  double share = 0;

  bool operator==(const RareNote&) const = default;
};

struct Outlier {
  // A smaller jump may be chance.
  static constexpr double kLeastJump = 8;

  double level = 0;
  double jump = 0;
  std::string tensor;
  double row = 0;
  uint32_t others = 0;
  BatchPlace batch;
  std::vector<RareNote> rare_notes;
  bool in_batch = false;
  bool forward = false;

  bool operator==(const Outlier&) const = default;
};

struct Audit {
  uint32_t layers = 0;
  uint32_t covered = 0;
  std::string left_out;
  std::string differing;
  bool learning = false;
};

struct Scalar {
  std::string name;
  double value = 0;
  bool earlier = false;
};

struct BatchMark {
  uint32_t fingerprint = 0;
  uint32_t group = 0;
  uint32_t ranks = 0;
};

struct StepRecord {
  uint64_t sequence = 0;
  int64_t step = 0;
  bool relative = false;
  double time = 0;
  std::optional<Vote> vote;
  std::optional<double> loss_scale;
  std::optional<double> learning_rate;
  bool guarded = false;
  Applied previous_applied = Applied::kUnknown;
  std::vector<Observation> observations;
  std::vector<uint32_t> absent;
  std::optional<RankOrigin> origin;
  uint32_t lost_observations = 0;
  std::vector<ExponentCounts> histograms;
  bool abandoned = false;
  std::vector<Update> updates;
  std::optional<Obstacles> obstacles;
  Objective objective = Objective::kUnknown;
  std::string notes;
  uint32_t random = 0;
  std::vector<Observation> weights;
  std::vector<double> rates;
  bool state_read = false;
  bool updated = false;
  bool after_save = false;
  std::string resumed_from;
  bool apart = false;
  std::optional<Outlier> outlier;
  std::optional<Audit> audit;
  std::vector<Scalar> scalars;
  std::optional<BatchMark> batch;
  std::optional<RankOrigin> evaluation;
};

struct Heartbeat {
  uint64_t sequence = 0;
  Stage stage = Stage::kBetweenSteps;
  uint32_t observations = 0;
  bool saw_backward = false;
  uint64_t evaluations = 0;
  bool paused = false;
  uint32_t abandoned = 0;
  std::string abandoned_origin;
  std::string unwatched;
  bool stops_itself = false;
  std::vector<std::string> unseen;

  bool operator==(const Heartbeat&) const = default;
};

struct Crash {
  std::string error;
  double time = 0;
  uint64_t sequence = 0;
  bool secondary = false;
  std::optional<bool> first;
};

struct Goodbye {
  Applied last_applied = Applied::kUnknown;
  std::string error;
  std::optional<Crash> crash;
  bool interrupted = false;

  // Whether the rank was watched to the end of its training.
  bool clean() const { return error.empty() && !crash && !interrupted; }
};

struct Checkpoint {
  enum class State : uint8_t { kNotLookedAt, kWriting, kSealed };

  std::string path;
  int64_t step = 0;
  std::optional<int64_t> sequence;
  State state = State::kNotLookedAt;
  Seal seal;
  int64_t changed = 0;
  uint64_t bytes = 0;
  uint64_t file_system = 0;
  bool nonfinite = false;
  std::string reading;
  std::string moved_from;
  uint32_t declarers = 0;
  uint32_t rank = 0;
  bool withdrawn = false;

  bool is_url() const { return path.find("://") != std::string::npos; }
  bool IsSameSave(const Checkpoint& other) const {
    return path == other.path && sequence == other.sequence && step == other.step;
  }

  // Takes in another report of the same save, from any rank.
  void Absorb(const Checkpoint& other) {
    nonfinite |= other.nonfinite;
    withdrawn |= other.withdrawn;
    file_system = std::max(file_system, other.file_system);
    if (!other.reading.empty()) reading = other.reading;
    if (std::tie(other.state, other.changed, other.bytes) < std::tie(state, changed, bytes)) return;
    std::tie(state, changed, bytes, seal) =
        std::tie(other.state, other.changed, other.bytes, other.seal);
  }

  bool operator==(const Checkpoint&) const = default;
};

struct Rerun {
  enum class Outcome : uint8_t { kUnclear, kPending, kSameBits, kRepeated, kNotRepeated };

  uint64_t sequence = 0;
  Outcome outcome = Outcome::kUnclear;
  std::string operation;
  bool only_read = false;
  std::string module;
  std::string source;
  uint32_t rank = 0;

  std::optional<bool> repeated() const {
    if (outcome <= Outcome::kPending) return std::nullopt;
    return outcome != Outcome::kNotRepeated;
  }

  bool operator==(const Rerun&) const = default;
};

struct Batch {
  std::optional<Hello> hello;
  std::vector<TensorInfo> tensors;
  std::vector<std::string> steps;  // Each from EncodeStep.
  std::optional<Heartbeat> heartbeat;
  std::optional<Goodbye> goodbye;
  uint64_t dropped = 0;
  std::vector<Checkpoint> checkpoints;
  std::vector<Rerun> reruns;
  bool asks_what_to_keep = false;
};

struct News {
  std::string id;
  std::string json;
  bool stops = false;
  bool pending = false;
};

struct Keep {
  std::vector<std::string> settled;
  std::vector<std::string> recent;
  bool harmed = false;
};

struct Ack {
  std::vector<News> incidents;
  std::optional<uint64_t> judged;
  std::optional<Keep> keep;
  int64_t step_offset = 0;
  std::string unheard_file;
};

}  // namespace gradwatch

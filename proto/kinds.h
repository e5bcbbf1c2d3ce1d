// The kinds of tensor that a rank observes. Whatever differs from kind to kind is a column here, so
// a new kind is a value in ingest.proto, a row in this table, and the hook that observes it.
#pragma once

#include <cstdint>
#include <iterator>
#include <string_view>

#include "base/enums.h"
#include "kernels/task.h"

namespace gradwatch {

// The values are those of the wire.
enum class Kind : uint8_t {
  kUnknown,
  kGrad,
  kLocalGrad,
  kActivation,
  kActivationGrad,
  kLoss,
  kParam,
  kOptimizerState,
  kInput,
  kInputGrad,
  kClippedGrad,
  kBuffer,
  kInnerActivation,
  kBranchGrad,
  kUpdate,
  kAttentionLogit,
  kExpertLoad,
  kLeftoverGrad,
  kUsedGrad,
  kWeightChange,
  kScalar,
  kAudited,
  kBatch,
  kDiscardedPasses,
  kSaturation,
  kStuckAverage,
  kFirstChange,
};

// Where in a step a tensor is read.
enum class Pass : uint8_t {
  kForward,
  kBackward,
  kAtVote,
  kAfterVote,  // The step has been sent by then, so it travels with the next one.
  kAside,      // At any time. It is no part of a training pass, and has no `every` for users.
};

// What else sets a kind apart. A row has any number of these.
enum Trait : uint8_t {
  kOfModule = 1 << 0,      // It flows through a module, so it can show where a NaN was made.
  kCompared = 1 << 1,      // The vote checks that its copies are equal.
  kLastStands = 1 << 2,    // Of several in one step the last counts. Otherwise they are pooled.
  kPerRank = 1 << 3,       // It is never exported merged over the ranks.
  kInBadStep = 1 << 4,     // It is also read in a step whose vote saw a non-finite value,
  kAfterBadStep = 1 << 5,  // or as soon as the host has heard of one.
  kLeastStands = 1 << 6,   // Of several in one step the smallest counts.
  kSentOnTime = 1 << 7,    // It is read before the step that is due, which old records keep.
};

struct KindInfo {
  Kind kind;
  std::string_view name;
  Pass pass;
  Role::Use in_vote;
  uint32_t every;  // The default number of steps between two readings. 0 is never.
  int traits = 0;
};

inline constexpr KindInfo kKinds[] = {
    {Kind::kUnknown, "unknown", Pass::kAtVote, Role::kNone, 0},
    {Kind::kGrad, "grad", Pass::kAtVote, Role::kGradient, 1, kCompared},
    {Kind::kLocalGrad, "local_grad", Pass::kBackward, Role::kSuspect, 1, kLastStands | kPerRank},
    {Kind::kActivation, "activation", Pass::kForward, Role::kActivation, 1, kOfModule},
    {Kind::kActivationGrad, "activation_grad", Pass::kBackward, Role::kSuspect, 1, kOfModule},
    {Kind::kLoss, "loss", Pass::kAtVote, Role::kLoss, 1},
    {Kind::kParam, "param", Pass::kAtVote, Role::kNone, 100, kCompared | kInBadStep},
    {Kind::kOptimizerState, "optimizer_state", Pass::kAtVote, Role::kNone, 100, kAfterBadStep},
    {Kind::kInput, "input", Pass::kForward, Role::kNone, 0, kOfModule},
    {Kind::kInputGrad, "input_grad", Pass::kBackward, Role::kSuspect, 0, kOfModule},
    {Kind::kClippedGrad, "clipped_grad", Pass::kAfterVote, Role::kNone, 0, kLastStands},
    {Kind::kBuffer, "buffer", Pass::kAtVote, Role::kNone, 100, kInBadStep | kAfterBadStep},
    {Kind::kInnerActivation, "inner_activation", Pass::kForward, Role::kNone, 10},
    {Kind::kBranchGrad, "branch_grad", Pass::kBackward, Role::kSuspect, 1, kOfModule},
    {Kind::kUpdate, "update", Pass::kAfterVote, Role::kNone, 20, kSentOnTime},
    {Kind::kAttentionLogit, "attention_logit", Pass::kForward, Role::kNone, 10},
    {Kind::kExpertLoad, "expert_load", Pass::kForward, Role::kNone, 10},
    {Kind::kLeftoverGrad, "leftover_grad", Pass::kBackward, Role::kNone, 10, kLeastStands},
    {Kind::kUsedGrad, "used_grad", Pass::kAtVote, Role::kNone, 1, kInBadStep},
    {Kind::kWeightChange, "weight_change", Pass::kAfterVote, Role::kNone, 10,
     kSentOnTime | kLastStands},
    {Kind::kScalar, "scalar", Pass::kAside, Role::kNone, 1},
    {Kind::kAudited, "audited", Pass::kAside, Role::kNone, 1},
    {Kind::kBatch, "batch", Pass::kAside, Role::kNone, 1},
    {Kind::kDiscardedPasses, "discarded_passes", Pass::kAside, Role::kNone, 1},
    {Kind::kSaturation, "saturation", Pass::kAside, Role::kNone, 1},
    {Kind::kStuckAverage, "stuck_average", Pass::kAside, Role::kNone, 1},
    {Kind::kFirstChange, "first_change", Pass::kAside, Role::kNone, 1},
};
static_assert(InOrderOfKind(kKinds));

inline constexpr auto kKindNames = NamesIn(kKinds);

inline const KindInfo& InfoOf(Kind kind) { return kKinds[static_cast<size_t>(kind)]; }
inline std::string_view NameOf(Kind kind) { return InfoOf(kind).name; }
inline Pass PassOf(Kind kind) { return InfoOf(kind).pass; }
inline bool Is(Kind kind, Trait trait) { return (InfoOf(kind).traits & trait) != 0; }

}  // namespace gradwatch

// The kinds of incident. Whatever differs from kind to kind, outside the rule that finds it, is a
// column here. The names are stored, and are public.
#pragma once

#include <cstdint>
#include <optional>
#include <string_view>

#include "base/enums.h"
#include "proto/kinds.h"

namespace gradwatch::daemon {

enum class IncidentKind : uint8_t {
  kOverflow,
  kLossScaleCollapse,
  kGradSpike,
  kGradExplosion,
  kLossSpike,
  kDivergence,
  kNotLearning,
  kDeadGradient,
  kHeadroom,
  kRankOutlier,
  kReplicaMismatch,
  kStall,
  kRankLost,
  kCrash,
  kUnwatched,
  kStuckWeights,
  kUnclearedGradients,
  kActivationGrowth,
  kAttentionLogits,
  kUpdateSpike,
  kRouterCollapse,
  kResumeMismatch,
  kScalar,
  kCorruption,
  kDiscardedGradients,
  kDuplicateData,
};

enum class Family : uint8_t {
  kNonFinite,     // Its origin is traced in one step, and combines with other ranks' and nodes'.
  kInstability,   // Warnings of this family that overlap are one incident.
  kIdle,          // The job takes steps, and they change nothing.
  kHalt,          // The job takes no steps. Its first step is the one that never ended.
  kBlind,         // The trouble is gradwatch's own: it does not see all of the job.
  kEarlyWarning,  // It comes before harm. If harm follows, the safe step goes back before it.
  kOther,
};

// Which of a job's nodes speaks for an incident that several have raised.
enum class Claim : uint8_t { kBestOrigin, kFurthestBehind, kFirstToRaise };

struct IncidentKindInfo {
  IncidentKind kind;
  std::string_view name;
  Family family;
  std::optional<IncidentKind> escalates;  // The milder kind whose incident it takes over.
  Claim claim = Claim::kBestOrigin;
  bool shows_neighbours = false;  // Whether its evidence has the tensors around its origin.
  Kind follows = Kind::kUnknown;  // Its evidence has the origin's tensor of this kind, over time.
};

inline constexpr IncidentKindInfo kIncidentKinds[] = {
    {IncidentKind::kOverflow, "overflow", Family::kNonFinite, {}, Claim::kBestOrigin, true},
    {IncidentKind::kLossScaleCollapse, "loss_scale_collapse", Family::kOther},
    {IncidentKind::kGradSpike, "grad_spike", Family::kInstability},
    {IncidentKind::kGradExplosion, "grad_explosion", Family::kInstability,
     IncidentKind::kGradSpike},
    {IncidentKind::kLossSpike, "loss_spike", Family::kInstability},
    {IncidentKind::kDivergence, "divergence", Family::kInstability, IncidentKind::kLossSpike},
    {IncidentKind::kNotLearning, "not_learning", Family::kIdle},
    {IncidentKind::kDeadGradient, "dead_gradient", Family::kOther},
    {IncidentKind::kHeadroom, "headroom", Family::kOther, {}, Claim::kBestOrigin, true},
    {IncidentKind::kRankOutlier, "rank_outlier", Family::kEarlyWarning},
    {IncidentKind::kReplicaMismatch, "replica_mismatch", Family::kOther},
    {IncidentKind::kStall, "stall", Family::kHalt, {}, Claim::kFurthestBehind},
    {IncidentKind::kRankLost, "rank_lost", Family::kHalt, {}, Claim::kFirstToRaise},
    {IncidentKind::kCrash, "crash", Family::kHalt, {}, Claim::kFirstToRaise},
    {IncidentKind::kUnwatched, "unwatched", Family::kBlind},
    {.kind = IncidentKind::kStuckWeights,
     .name = "stuck_weights",
     .family = Family::kOther,
     .follows = Kind::kParam},
    {.kind = IncidentKind::kUnclearedGradients,
     .name = "uncleared_gradients",
     .family = Family::kOther,
     .follows = Kind::kLeftoverGrad},
    {.kind = IncidentKind::kActivationGrowth,
     .name = "activation_growth",
     .family = Family::kEarlyWarning,
     .follows = Kind::kActivation},
    {.kind = IncidentKind::kAttentionLogits,
     .name = "attention_logits",
     .family = Family::kEarlyWarning,
     .follows = Kind::kAttentionLogit},
    {.kind = IncidentKind::kUpdateSpike,
     .name = "update_spike",
     .family = Family::kEarlyWarning,
     .follows = Kind::kUpdate},
    {.kind = IncidentKind::kRouterCollapse,
     .name = "router_collapse",
     .family = Family::kEarlyWarning,
     .follows = Kind::kExpertLoad},
    {IncidentKind::kResumeMismatch, "resume_mismatch", Family::kOther},
    {IncidentKind::kScalar, "scalar", Family::kOther},
    {IncidentKind::kCorruption, "corruption", Family::kEarlyWarning},
    {IncidentKind::kDiscardedGradients, "discarded_gradients", Family::kOther},
    {IncidentKind::kDuplicateData, "duplicate_data", Family::kOther},
};
static_assert(InOrderOfKind(kIncidentKinds));

inline constexpr auto kIncidentKindNames = NamesIn(kIncidentKinds);

inline const IncidentKindInfo& InfoOf(IncidentKind kind) {
  return kIncidentKinds[static_cast<size_t>(kind)];
}
inline std::string_view NameOf(IncidentKind kind) { return InfoOf(kind).name; }
inline Family FamilyOf(IncidentKind kind) { return InfoOf(kind).family; }

}  // namespace gradwatch::daemon

#include "daemon/merge/step_hash.h"

namespace gradwatch::daemon {
namespace {

// One to one in `value`, so a change in one tensor always shows in the sum.
uint32_t Scrambled(uint32_t name, uint32_t value) {
  uint32_t bits = (value ^ name) * 0x9E3779B1;
  bits = (bits ^ bits >> 15) * 0x85EBCA77;
  return bits ^ bits >> 13;
}

}  // namespace

std::optional<StepHash::Part> StepHash::PartOf(Kind kind) {
  switch (kind) {
    case Kind::kParam:
      return kWeights;
    case Kind::kActivation:
    case Kind::kLoss:
      return kForward;
    case Kind::kActivationGrad:
    case Kind::kLocalGrad:
      return kBackward;
    case Kind::kGrad:
      return kReduced;
    default:
      return std::nullopt;
  }
}

StepHash StepHash::Of(const Rank& rank, const StepRecord& record) {
  StepHash hash{.random = record.random};
  for (const Observation& seen : record.observations) {
    const std::optional<Part> part = PartOf(rank.catalog[seen.tensor].kind);
    if (!part) continue;
    const uint32_t name = rank.places[seen.tensor].name_hash;
    hash.parts[*part].names += Scrambled(name, 1);
    hash.parts[*part].values += Scrambled(name, seen.summary.fingerprint);
  }
  return hash;
}

}  // namespace gradwatch::daemon

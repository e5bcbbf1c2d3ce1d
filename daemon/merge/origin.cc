#include "daemon/merge/origin.h"

#include <algorithm>
#include <iterator>
#include <tuple>

namespace gradwatch::daemon {
namespace {

// Lower is better.
auto Standing(const Origin& origin) {
  return std::tuple(origin.basis == Basis::kUnknown, origin.weakness(),
                    origin.timed() ? origin.order : 0);
}

}  // namespace

Origin Origin::Of(const StepRecord& record, uint32_t rank, const std::string& host) {
  Origin origin{.heard = 1};
  if (record.vote) {
    origin.voters = record.vote->voters;
    // A rank that observes nothing cannot say that it is not the origin.
    origin.job_holders = record.vote->holds_origin + record.vote->unchecked;
    origin.voted_rank = record.vote->origin_rank;
  }
  if (!record.origin) return origin;
  origin.ranks = {rank};
  origin.host = host;
  origin.phase = record.origin->phase;
  origin.tensor = record.origin->tensor;
  origin.basis = record.origin->basis;
  origin.order = record.origin->order;
  origin.nan = record.origin->nan;
  origin.inf = record.origin->inf;
  origin.or_beside = record.origin->or_beside;
  origin.batch = record.origin->batch;
  origin.holders = origin.basis == Basis::kReduced ? 0 : 1;
  return origin;
}

int Origin::weakness() const {
  // Bad data comes before any gradient. And where DDP reduces each micro-batch, it has spread to
  // the other ranks' own gradients by the next one.
  const bool in_data = basis == Basis::kReceived && phase == Phase::kForward;
  if (in_data) return static_cast<int>(Basis::kOwnGradient);
  return static_cast<int>(basis) + (basis >= Basis::kOwnGradient ? 1 : 0);
}

bool Origin::elsewhere() const {
  const bool weak = basis == Basis::kUnknown || basis >= Basis::kReceived;
  return weak && heard < voters && (holders < job_holders || ranks.empty());
}

Origin Origin::Named() const {
  if (elsewhere()) return {};
  Origin named = *this;
  if (basis == Basis::kReduced && ranks.size() == heard && voters > 1) {
    named.ranks.clear();
    named.host.clear();
    named.batch = {};
  }
  return named;
}

Origin Combine(const Origin& a, const Origin& b) {
  const bool same_place = a.basis == b.basis && a.phase == b.phase && a.tensor == b.tensor;
  // DDP may spread bad values between micro-batches, so a later micro-batch's own gradient is no
  // tie with an earlier micro-batch's.
  const bool same_time = a.basis != Basis::kOwnGradient || a.order == b.order;
  const bool tie = (same_place && same_time) || (a.basis == Basis::kReduced && b.basis == a.basis);
  Origin out = (tie ? a.ranks <= b.ranks
                    : std::tuple(Standing(a), a.ranks) <= std::tuple(Standing(b), b.ranks))
                   ? a
                   : b;
  if (tie) {
    out.ranks.clear();
    std::set_union(a.ranks.begin(), a.ranks.end(), b.ranks.begin(), b.ranks.end(),
                   std::back_inserter(out.ranks));
    out.order = std::min(a.order, b.order);
  }
  out.heard = a.heard + b.heard;
  out.holders = a.holders + b.holders;
  out.voters = std::max(a.voters, b.voters);
  out.job_holders = std::max(a.job_holders, b.job_holders);
  out.voted_rank = a.voted_rank ? a.voted_rank : b.voted_rank;
  return out;
}

}  // namespace gradwatch::daemon

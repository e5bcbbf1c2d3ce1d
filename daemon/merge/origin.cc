#include "daemon/merge/origin.h"

#include <algorithm>
#include <iterator>
#include <tuple>

namespace gradwatch::daemon {
namespace {

// Lower is better.
auto Standing(const Origin& origin) {
  return std::tuple(origin.evidence == Evidence::kUnknown, origin.evidence,
                    origin.timed() ? origin.order : 0);
}

}  // namespace

Origin Origin::Of(const StepRecord& record, uint32_t rank, const std::string& host) {
  Origin origin{.heard = 1};
  if (record.vote) {
    origin.voters = record.vote->voters;
    origin.job_holders = record.vote->holds_origin;
  }
  if (!record.origin) return origin;
  origin.ranks = {rank};
  origin.host = host;
  origin.phase = record.origin->phase;
  origin.tensor = record.origin->tensor;
  origin.evidence = record.origin->evidence;
  origin.order = record.origin->order;
  origin.nan = record.origin->nan;
  origin.inf = record.origin->inf;
  origin.holders = origin.evidence == Evidence::kReduced ? 0 : 1;
  return origin;
}

bool Origin::elsewhere() const {
  const bool weak = evidence == Evidence::kUnknown || evidence >= Evidence::kReceived;
  return weak && heard < voters && (holders < job_holders || ranks.empty());
}

Origin Origin::Named() const {
  if (elsewhere()) return {};
  Origin named = *this;
  if (evidence == Evidence::kReduced && ranks.size() == heard && voters > 1) {
    named.ranks.clear();
    named.host.clear();
  }
  return named;
}

Origin Combine(const Origin& a, const Origin& b) {
  const bool same_place = a.evidence == b.evidence && a.phase == b.phase && a.tensor == b.tensor;
  const bool tie = same_place || (a.evidence == Evidence::kReduced && b.evidence == a.evidence);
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
  return out;
}

}  // namespace gradwatch::daemon

#include "daemon/incidents/incident.h"

#include <algorithm>

namespace gradwatch::daemon {

std::string IncidentId(const std::string& text) {
  constexpr std::string_view kAlphabet = "0123456789abcdefghjkmnpqrstvwxyz";
  uint64_t hash = StableHash(text);
  hash = (hash ^ hash >> 32) * 0x9E3779B97F4A7C15;
  std::string id;
  for (int i = 0; i < 10; ++i, hash <<= 5) id += kAlphabet[hash >> 59];
  return id;
}

double Precedence(const Incident& incident) {
  const Claim claim = InfoOf(incident.kind).claim;
  if (claim == Claim::kFirstToRaise) {
    constexpr double kMuchLater = 1e6;  // For a node that saw only the effects.
    // The ranks' own order counts for more than the time at which each daemon raised the incident.
    const double later = incident.origin.order > 0 ? kMuchLater / 2 : 0;
    return incident.time + (incident.origin.ranks.empty() ? kMuchLater : later);
  }
  // Digits of base 2^20, which a double holds exactly: basis, order, rank.
  constexpr double kBase = kMaxWorldSize;
  constexpr double kNoRank = 8;
  const Origin origin = incident.origin.Named();
  const bool named = !origin.ranks.empty();
  // The node that is furthest behind comes first even if it can name no rank.
  const double basis = named || claim == Claim::kFurthestBehind
                           ? origin.weakness()
                           : kNoRank + (origin.tensor.empty() ? 1 : 0);
  const double order = origin.timed() ? std::min<double>(origin.order, kBase - 1) : 0;
  return (basis * kBase + order) * kBase + (named ? origin.ranks.front() : kBase - 1);
}

int64_t WholePrecedence(const Incident& incident) {
  const double precedence = Precedence(incident) * (incident.ends_job() ? 1000 : 1);
  return precedence > 0 ? static_cast<int64_t>(std::min(precedence, 1e17)) : 0;
}

}  // namespace gradwatch::daemon

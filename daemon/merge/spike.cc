#include "daemon/merge/spike.h"

#include <algorithm>
#include <tuple>

namespace gradwatch::daemon {
namespace {

constexpr double kAboveOthers = 4;

auto Strength(const Outlier& outlier) {
  return std::tuple(outlier.in_batch ? outlier.row : 0, outlier.tensor.empty() ? 0 : outlier.jump,
                    outlier.level);
}

}  // namespace

std::optional<Spike> Spike::Of(const StepRecord& record, uint32_t rank, const std::string& host) {
  if (!record.outlier) return std::nullopt;
  return Spike{.rank = rank,
               .host = host,
               .outlier = *record.outlier,
               .compared = record.outlier->row > 0 ? 1U : 0U};
}

bool Spike::in_module() const {
  return (outlier.forward || !in_batch()) && !outlier.tensor.empty() &&
         (voters == 1 || (heard > 1 && outlier.jump > kAboveOthers * others_jump));
}

bool Spike::in_rank() const {
  return others_level > 0 && outlier.level > kAboveOthers * std::max(others_level, 1.0);
}

Origin Spike::Named() const {
  Origin origin;
  if (in_batch() || in_module() || in_rank()) {
    origin.ranks = {rank};
    origin.host = host;
  }
  if (in_module()) {
    origin.phase = outlier.forward ? Phase::kForward : Phase::kBackward;
    origin.tensor = outlier.tensor;
  }
  if (!origin.ranks.empty() || voters == 1) {
    origin.batch = outlier.batch;
  } else if (!notes_differ && !outlier.batch.micro_batch) {
    origin.batch.notes = outlier.batch.notes;
  }
  return origin;
}

Spike Combine(const Spike& a, const Spike& b) {
  const bool a_leads =
      std::pair(Strength(a.outlier), b.rank) > std::pair(Strength(b.outlier), a.rank);
  Spike out = a_leads ? a : b;
  const Spike& other = a_leads ? b : a;
  out.others_level = std::max({out.others_level, other.others_level, other.outlier.level});
  out.others_jump = std::max({out.others_jump, other.others_jump, other.outlier.jump});
  out.heard += other.heard;
  out.compared += other.compared;
  out.notes_differ |= other.notes_differ || out.outlier.batch.notes != other.outlier.batch.notes;
  return out;
}

}  // namespace gradwatch::daemon

#include "daemon/views/headroom.h"

#include <algorithm>
#include <cfloat>
#include <cmath>
#include <utility>
#include <vector>

#include "daemon/incidents/wording.h"
#include "daemon/merge/headroom.h"
#include "daemon/views/page_values.h"

namespace gradwatch::daemon {
namespace {

constexpr size_t kWorstRows = 6;

bool IsStored(Kind kind) {
  return Is(kind, kOfModule) || kind == Kind::kGrad || kind == Kind::kParam ||
         kind == Kind::kInnerActivation;
}

bool IsGradient(Kind kind) { return kind == Kind::kGrad || PassOf(kind) == Pass::kBackward; }

// A mask holds the lowest value of whichever format it is made in.
bool IsMask(const Observation& seen) {
  return SizeOf(seen.dtype) > 1 && seen.summary.min == -LargestFinite(seen.dtype) &&
         seen.summary.max < LargestFinite(seen.dtype) / 2;
}

// Whether `s`, which has no loss scale, cannot have had its underflow counted for this format.
bool RulesOut(const Summary& s, DType format) {
  const double limit = UnderflowLimit(format);
  const int64_t tiny = s.near_zero - s.zeros;
  if (limit < kNearZero ? s.underflow > tiny : s.underflow < tiny) return true;
  if (s.abs_max() <= limit) return s.underflow != s.finite() - s.zeros;
  return s.zeros == 0 && (s.abs_min <= limit) != (s.underflow > 0);
}

struct WorstRow {
  double badness;
  uint32_t tensor;
  std::vector<std::string> cells;  // After the tensor's name and kind.
  bool marked;
};

PageJson WorstRows(std::vector<WorstRow> rows, const Roster& roster) {
  std::ranges::stable_sort(rows, std::greater(), &WorstRow::badness);
  rows.resize(std::min(rows.size(), kWorstRows));
  PageJson json = PageJson::array();
  for (auto& [badness, id, cells, marked] : rows) {
    const TensorInfo& tensor = roster.tensors()[id];
    cells.insert(cells.begin(), {tensor.name, std::string(NameOf(tensor.kind))});
    json.push_back({{"key", cells[1] + " " + cells[0]},
                    {"badness", std::min(badness, DBL_MAX)},
                    {"cells", cells},
                    {"marked", marked}});
  }
  return json;
}

}  // namespace

void WorstCases::Add(const ClosedStep& step) {
  ++steps_;
  steps_with_inner_ += step.Has(Kind::kInnerActivation) ? 1 : 0;
  for (const Observation& seen : step.tensors) {
    const Summary& s = seen.summary;
    const bool is_bad = step.overflow() && s.nonfinite() > 0;
    if (is_bad && seen.scaled) return;  // A loss scaler looks for the top by going over it.
    if (IsStored(roster_.tensors()[seen.tensor].kind) && seen.known_dtype && !IsMask(seen)) {
      AddTensor(seen, step, is_bad && s.pos_inf + s.neg_inf > 0);
    }
    if (is_bad) return;  // What follows from a bad tensor shows nothing about ranges.
  }
}

void WorstCases::AddTensor(const Observation& seen, const ClosedStep& step, bool overflowed) {
  const Summary& s = seen.summary;
  const double scale = step.loss_scale.value_or(1);
  const double value = overflowed ? INFINITY : s.abs_max() * (seen.scaled ? scale : 1);
  if (value == 0) return;
  const auto keep = [&](ByTensor& worst, double badness) {
    Worst& kept = worst[seen.tensor];
    if (badness > kept.badness) kept = {badness, value, step.step, seen.dtype};
  };
  keep(largest_, value);
  keep(fullest_, overflowed ? INFINITY : ShareOfRange(seen, scale));
  // Once unscaled, a gradient no longer shows what the narrow format had to hold.
  const bool was_unscaled =
      step.loss_scale && !seen.scaled && IsGradient(roster_.tensors()[seen.tensor].kind);
  if (overflowed || was_unscaled) return;
  if (s.underflow > 0) {
    keep(underflows_, static_cast<double>(s.underflow) /
                          static_cast<double>(std::max<int64_t>(s.finite() - s.zeros, 1)));
  }
  if (!seen.scaled) std::erase_if(counted_for_, [&](DType each) { return RulesOut(s, each); });
}

PageJson WorstCases::Nearest(std::optional<DType> format, bool gradients) const {
  const double top = format ? LargestFinite(*format) : 1;
  std::vector<WorstRow> rows;
  for (const auto& [tensor, worst] : format ? largest_ : fullest_) {
    if (IsGradient(roster_.tensors()[tensor].kind) != gradients) continue;
    const double share = worst.badness / top;
    rows.push_back(
        {share,
         tensor,
         {std::string(NameOf(worst.dtype)), std::to_string(worst.step), Number(worst.value),
          std::isinf(share) ? "overflowed" : Number(-std::log2(share))},
         share >= 0.5});
  }
  return WorstRows(std::move(rows), roster_);
}

PageJson WorstCases::Underflows() const {
  std::vector<WorstRow> rows;
  for (const auto& [tensor, worst] : underflows_) {
    rows.push_back({worst.badness,
                    tensor,
                    {std::to_string(worst.step), Number(100 * worst.badness) + "%"},
                    worst.badness >= 0.25});
  }
  return WorstRows(std::move(rows), roster_);
}

PageJson WorstCases::ToJson() const {
  PageJson json = {{"steps", steps_},
                   {"stepsWithInner", steps_with_inner_},
                   {"underflows", Underflows()},
                   {"countedFor", PageJson::array()}};
  const auto add = [&](const std::string& name, std::optional<DType> format) {
    json["formats"][name] = {{"values", Nearest(format, false)},
                             {"gradients", Nearest(format, true)}};
  };
  add("own", std::nullopt);
  for (const DType format : kFormats) add(std::string(NameOf(format)), format);
  for (const DType format : counted_for_) json["countedFor"].push_back(NameOf(format));
  return json;
}

}  // namespace gradwatch::daemon

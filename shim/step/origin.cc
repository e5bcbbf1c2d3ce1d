#include "shim/step/origin.h"

#include <algorithm>
#include <limits>
#include <set>

#include "shim/step/batch_place.h"

namespace gradwatch::shim {
namespace {

// So that one stray infinity does not excuse a tensor for the rest of the run.
constexpr uint64_t kCleanStepsRemembered = 1000;

enum Class { kNan, kPosInf, kNegInf };

std::array<int64_t, 3> CountsOf(const Summary& summary) {
  return {summary.nan, summary.pos_inf, summary.neg_inf};
}

bool IsForward(Kind kind) { return PassOf(kind) == Pass::kForward; }

}  // namespace

// One step's observations, and the questions that the origin needs answered.
class OriginFinder::Search {
 public:
  Search(const OriginFinder& finder, std::span<const TensorInfo> catalog,
         std::span<const Observation> observations)
      : finder_(finder), catalog_(catalog), rows_(observations) {}

  std::optional<RankOrigin> InParameters() const {
    const auto row = FirstBad(Kind::kParam);
    if (!row) return std::nullopt;
    return At(*row, Basis::kParameter, Phase::kParameter, NameAt(*row));
  }

  std::optional<RankOrigin> InPasses(const std::optional<Vote>& vote) const {
    const auto row = FirstBadWhere([](Kind kind) { return Is(kind, kOfModule); });
    if (row && IsForward(KindAt(*row))) return InForward(*row);

    // The loss that the trainer passed lies between the last forward and the last backward.
    const size_t loss_order = EndOfLastForward();
    const auto bad_loss = FirstBad(Kind::kLoss);
    const auto maker = row ? MakerOfGradient(*row) : std::nullopt;
    if (bad_loss && !(maker && *row < loss_order)) {
      RankOrigin origin = At(*bad_loss, Basis::kMade, Phase::kLoss, "loss");
      origin.order = std::min(loss_order, row.value_or(loss_order));
      return origin;
    }
    if (!row) return std::nullopt;
    if (maker && KindAt(*row) == Kind::kActivationGrad && PassedOnOnlyFinite(*maker, *row)) {
      return At(*row, Basis::kMade, Phase::kBackward,
                std::string(kOutputOf) + std::string(ModuleOf(NameAt(*row))));
    }
    if (maker) return InBackward(*maker, *row);

    // The first gradient to enter the model was bad.
    const bool has_loss = Last(Kind::kLoss, rows_.size()).has_value();
    if (!has_loss && vote && vote->loss) {
      return At(*row, Basis::kReceived, Phase::kBackward, ModuleOf(NameAt(*row)));
    }
    const bool loss_was_finite = has_loss && *row >= loss_order;
    return At(*row, Basis::kMade, loss_was_finite ? Phase::kBackward : Phase::kLoss, "loss");
  }

  // A bad target shows first in the gradient of its row, so this also serves for a bad loss.
  BatchPlace InBatch(std::span<const Note> notes) const {
    const auto row = FirstBadWhere([](Kind kind) { return Is(kind, kOfModule); });
    if (!row) return {};
    // Beside a mask, the first non-finite element may be the mask's.
    Observation masks = rows_[*row];
    masks.summary.nan = masks.summary.pos_inf = 0;
    const bool masked = masks.summary.neg_inf > 0 && !finder_.Unusual(KindAt(*row), masks);
    return PlaceInBatch(catalog_, rows_, *row, {.first_nonfinite = !masked}, notes);
  }

  // Of one forward pass. What it masks again before its end does no harm.
  std::optional<RankOrigin> InEvaluation() const {
    const auto is_bad = [&](size_t row) {
      return Bad(row) && rows_[row].summary.nan + rows_[row].summary.pos_inf > 0;
    };
    if (!is_bad(rows_.size() - 1)) return std::nullopt;
    size_t first = 0;
    while (!is_bad(first)) ++first;
    RankOrigin origin = InForward(first);
    const bool masked = rows_[first].summary.neg_inf > 0;
    origin.batch = PlaceInBatch(catalog_, rows_, first, {.first_nonfinite = !masked}, {});
    return origin;
  }

  std::optional<RankOrigin> InGradients(const std::optional<Vote>& vote) const {
    if (const auto row = FirstBad(Kind::kLocalGrad)) {
      return At(*row, Basis::kOwnGradient, Phase::kBackward, NameAt(*row));
    }
    // Parameters come in forward order, so backward reached the last bad one first.
    for (size_t row = rows_.size(); row-- > 0;) {
      if (KindAt(row) != Kind::kGrad || !Bad(row)) continue;
      const bool alone = vote && vote->voters == 1;
      return At(row, alone ? Basis::kOwnGradient : Basis::kReduced,
                alone ? Phase::kBackward : Phase::kReduced, NameAt(row));
    }
    return std::nullopt;
  }

 private:
  Kind KindAt(size_t row) const { return catalog_[rows_[row].tensor].kind; }
  std::string_view NameAt(size_t row) const { return catalog_[rows_[row].tensor].name; }
  bool Bad(size_t row) const { return finder_.Unusual(KindAt(row), rows_[row]); }

  RankOrigin At(size_t row, Basis basis, Phase phase, std::string_view name) const {
    const Summary& summary = rows_[row].summary;
    return {.basis = basis,
            .phase = phase,
            .tensor = std::string(name),
            .order = static_cast<uint32_t>(row),
            .nan = static_cast<uint64_t>(summary.nan),
            .inf = static_cast<uint64_t>(summary.pos_inf + summary.neg_inf)};
  }

  template <class Test>
  std::optional<size_t> FirstBadWhere(Test test) const {
    for (size_t row = 0; row < rows_.size(); ++row) {
      if (Bad(row) && test(KindAt(row))) return row;
    }
    return std::nullopt;
  }

  std::optional<size_t> FirstBad(Kind kind) const {
    return FirstBadWhere([kind](Kind other) { return other == kind; });
  }

  std::optional<size_t> Last(Kind kind, size_t before, std::string_view name = {}) const {
    for (size_t row = before; row-- > 0;) {
      if (KindAt(row) == kind && (name.empty() || NameAt(row) == name)) return row;
    }
    return std::nullopt;
  }

  size_t EndOfLastForward() const {
    const auto last = Last(Kind::kActivation, rows_.size());
    return last ? *last + 1 : 0;
  }

  RankOrigin InForward(size_t row) const {
    if (KindAt(row) == Kind::kActivation) {
      RankOrigin origin = At(row, Basis::kMade, Phase::kForward, ModuleOf(NameAt(row)));
      origin.or_beside = rows_[row].after_code;
      return origin;
    }
    const bool entered_model = ModuleOf(NameAt(row)) == kModelInput;
    return At(row, entered_model ? Basis::kReceived : Basis::kMade, Phase::kForward,
              entered_model ? NameAt(row) : std::string(kInputOf) + std::string(NameAt(row)));
  }

  // `began` is the gradient that the suspected module got. Where unobserved code makes or shares
  // that module's input, the weights decide: a module that got a finite gradient, and has a bad one
  // in its own weights, has made it.
  RankOrigin InBackward(size_t began, size_t bad) const {
    RankOrigin origin = At(bad, Basis::kMade, Phase::kBackward, ModuleOf(NameAt(began)));
    const auto output = Last(Kind::kActivation, began, NameAt(began));
    if (KindAt(began) == Kind::kBranchGrad || !output || !rows_[*output].after_code) return origin;
    const bool has_own = Last(Kind::kLocalGrad, rows_.size()).has_value();
    const auto in_weights = ModulesWithBad(has_own ? Kind::kLocalGrad : Kind::kGrad);
    if (in_weights.contains(origin.tensor)) return origin;
    const auto in_outputs = ModulesWithBad(Kind::kActivationGrad);
    // The last module of the forward pass may share its weight with the first.
    const std::string_view last = ModuleOf(NameAt(*Last(Kind::kActivation, began)));
    for (size_t row = began; row-- > 0 && !IsForward(KindAt(row));) {
      const std::string_view rival = ModuleOf(NameAt(row));
      if (KindAt(row) == Kind::kActivationGrad && rival != last && in_weights.contains(rival) &&
          !in_outputs.contains(rival) && !origin.tensor.starts_with(std::string(rival) + ".")) {
        origin.tensor = rival;
        return origin;
      }
    }
    origin.or_beside = true;
    return origin;
  }

  // The names of the bad tensors of this kind, and of all the modules around them.
  std::set<std::string_view> ModulesWithBad(Kind kind) const {
    std::set<std::string_view> modules;
    for (size_t row = 0; row < rows_.size(); ++row) {
      if (KindAt(row) != kind || !Bad(row)) continue;
      std::string_view name = ModuleOf(NameAt(row));
      while (modules.insert(name).second) name = name.substr(0, name.rfind('.'));
    }
    return modules;
  }

  // Whether all that the module passed on, between these rows, was observed.
  bool PassedOnOnlyFinite(size_t began, size_t bad) const {
    return Last(Kind::kBranchGrad, bad, ModuleOf(NameAt(began))) > began;
  }

  // A further output, such as a cache of keys, may be one that its module uses itself. So once the
  // first output has its gradient, that module is the suspect. The first module of the backward
  // pass is not, since the loss may use any of its outputs.
  bool MayFeedItself(size_t began, size_t bad) const {
    const std::string_view module = ModuleOf(NameAt(bad));
    if (NameAt(bad) == module || NameAt(began) != module) return false;
    for (size_t row = began; row-- > 0 && !IsForward(KindAt(row));) {
      if (KindAt(row) == Kind::kActivationGrad && ModuleOf(NameAt(row)) != module) return true;
    }
    return false;
  }

  // The gradient of a module's output was made by the module that last began its backward. Where
  // others may have added to it, their parts are observed, and come first.
  std::optional<size_t> MakerOfGradient(size_t bad) const {
    if (KindAt(bad) == Kind::kBranchGrad) return bad;
    std::optional<size_t> maker;
    for (size_t row = bad; row-- > 0 && !IsForward(KindAt(row));) {
      if (KindAt(row) != Kind::kActivationGrad) continue;
      if (KindAt(bad) == Kind::kActivationGrad && ModuleOf(NameAt(row)) == ModuleOf(NameAt(bad)) &&
          !MayFeedItself(row, bad)) {
        continue;
      }
      // Modules that hand on one tensor (a parent, a dropout that is off) share its gradient. The
      // one that computed it finished its forward first.
      if (maker && rows_[row].summary != rows_[*maker].summary) break;
      if (!maker || Last(Kind::kActivation, row, NameAt(row)) <
                        Last(Kind::kActivation, row, NameAt(*maker))) {
        maker = row;
      }
    }
    return maker;
  }

  const OriginFinder& finder_;
  std::span<const TensorInfo> catalog_;
  std::span<const Observation> rows_;
};

std::optional<RankOrigin> OriginFinder::Find(std::span<const TensorInfo> catalog,
                                             std::span<const Observation> observations,
                                             const std::optional<Vote>& vote, bool weights_tell,
                                             std::span<const Note> notes) {
  usual_until_.resize(catalog.size());
  const bool clean = vote && !vote->nonfinite();
  if (clean) Learn(catalog, observations);

  const Search search(*this, catalog, observations);
  if (auto origin = search.InParameters(); origin && (clean || weights_tell)) return origin;
  if (clean) return std::nullopt;
  if (auto origin = search.InPasses(vote)) {
    origin->batch = search.InBatch(notes);
    return origin;
  }
  return search.InGradients(vote);
}

RankOrigin OriginFinder::InEvaluations(std::span<const TensorInfo> catalog,
                                       std::span<const Observation> observations) const {
  while (!observations.empty()) {
    const auto next = std::ranges::find(observations.subspan(1), observations.front().tensor,
                                        &Observation::tensor);
    const Search pass(*this, catalog, {observations.begin(), next});
    if (const std::optional<RankOrigin> origin = pass.InEvaluation()) return *origin;
    observations = {next, observations.end()};
  }
  return {};
}

bool OriginFinder::Unusual(Kind kind, const Observation& observation) const {
  if (observation.summary.nonfinite() == 0) return false;
  const std::array<int64_t, 3> counts = CountsOf(observation.summary);
  for (const Class c : {kNan, kPosInf, kNegInf}) {
    // Before any clean step, -Inf in a forward pass is taken to be a mask.
    const bool presumed_mask = c == kNegInf && clean_steps_ == 0 && IsForward(kind);
    if (counts[c] > 0 && !presumed_mask && usual_until_[observation.tensor][c] <= clean_steps_) {
      return true;
    }
  }
  return false;
}

void OriginFinder::Learn(std::span<const TensorInfo> catalog,
                         std::span<const Observation> observations) {
  ++clean_steps_;
  if (std::ranges::none_of(observations, [](auto& each) { return each.summary.nonfinite() > 0; })) {
    return;
  }
  std::vector<bool> ends_with_nan(catalog.size());
  for (const Observation& each : observations) ends_with_nan[each.tensor] = each.summary.nan > 0;
  for (const Observation& observation : observations) {
    // A NaN that a later pass lacks may be from a batch that the loop threw away unnoticed.
    if (observation.summary.nan > 0 && !ends_with_nan[observation.tensor]) continue;
    const std::array<int64_t, 3> counts = CountsOf(observation.summary);
    for (const Class c : {kNan, kPosInf, kNegInf}) {
      if (counts[c] == 0) continue;
      uint64_t& until = usual_until_[observation.tensor][c];
      if (catalog[observation.tensor].kind != Kind::kParam) {
        until = clean_steps_ + kCleanStepsRemembered;
      } else if (clean_steps_ == 1 && c != kNan) {
        // A parameter may be a mask from the start. One that turns non-finite later is damaged.
        until = std::numeric_limits<uint64_t>::max();
      }
    }
  }
}

}  // namespace gradwatch::shim

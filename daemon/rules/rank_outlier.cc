// rank_outlier (warning): one rank's own gradients keep differing from its peers' on this node.
#include <algorithm>
#include <deque>
#include <vector>

#include "absl/strings/str_cat.h"
#include "daemon/incidents/wording.h"
#include "daemon/rules/rules.h"

namespace gradwatch::daemon {
namespace {

constexpr Setting kFactor{"rank_outlier_factor", 10, 1};

constexpr int64_t kRememberedSteps = 1000;
// A rank is named after this many occasions, if nearly all occasions are its own: a hard batch
// moves from rank to rank, and a bad machine does not. Odd steps in a row count as one occasion for
// each kRowSteps.
constexpr size_t kOccasions = 3;
constexpr double kOwnShare = 0.8;
constexpr int64_t kRowSteps = 10;
// A single element must stand out by this times rank_outlier_factor, which is for a whole gradient.
constexpr double kElementFactor = 100;

class RankOutlierRule final : public Rule {
 public:
  explicit RankOutlierRule(const Settings& settings) : rank_outlier_factor_(settings[kFactor]) {}

  std::string_view name() const override { return "rank_outlier"; }
  bool inherits() const override { return false; }
  int64_t reach() const override {
    const bool remembered = !occasions_.empty() && last_odd_ + kRememberedSteps >= latest_;
    return remembered ? occasions_.front().at.sequence - 1 : kNoReach;
  }
  int64_t clear_steps() const override { return kRememberedSteps; }

  Answer Check(const ClosedStep& step) override {
    latest_ = step.sequence;
    const auto shows_own = [](const RankStep& rank) { return rank.rank->has_own_gradients; };
    if (std::ranges::count_if(step.ranks, shows_own) < 2 || step.bad_gradient) return Unknown{};
    const std::optional<Odd> odd = FindOdd(step);
    if (!odd) return Clear{};
    const uint32_t rank = odd->rank->number;
    const bool same_row = !occasions_.empty() && occasions_.back().rank == rank &&
                          last_odd_ + 1 == step.sequence &&
                          step.sequence < occasions_.back().at.sequence + kRowSteps;
    last_odd_ = step.sequence;
    if (!same_row) occasions_.push_back({rank, PointOf(step)});
    while (occasions_.front().at.sequence + kRememberedSteps < step.sequence)
      occasions_.pop_front();

    const auto is_own = [&](const Occasion& occasion) { return occasion.rank == rank; };
    const auto own =
        static_cast<size_t>(std::count_if(occasions_.begin(), occasions_.end(), is_own));
    if (own < kOccasions ||
        static_cast<double>(own) < kOwnShare * static_cast<double>(occasions_.size())) {
      return Unknown{};
    }
    const Point first = std::find_if(occasions_.begin(), occasions_.end(), is_own)->at;
    return Finding{
        .kind = IncidentKind::kRankOutlier,
        .severity = Severity::kWarning,
        .first = first,
        .before = PointBefore(first),
        .origin = {.ranks = {rank},
                   .host = odd->rank->host,
                   .phase = Phase::kBackward,
                   .tensor = odd->tensor},
        .began = absl::StrCat("rank ", rank, " on ", odd->rank->host, " (", odd->rank->device, ")",
                              odd->tensor.empty() ? "" : ", in " + Quoted(odd->tensor)),
        .evidence = absl::StrCat("its own gradient differed from the other ranks' on ",
                                 Counted(own, "occasion"), "; the last time it was ",
                                 Number(odd->factor), " times theirs"),
        .advice = "give its data to another rank; if the fault stays on this host, drain the host"};
  }

 private:
  struct Odd {
    const Rank* rank;
    double factor;
    std::string tensor;
  };
  struct Occasion {
    uint32_t rank;
    Point at;
  };
  // One tensor over the ranks: its two largest magnitudes.
  struct Across {
    const Rank* top_rank = nullptr;
    double top = 0;
    double second = 0;
    uint32_t holders = 0;
  };

  template <class Visit>
  static void ForEachOwn(const RankStep& step, Visit visit) {
    if (!step.rank->has_own_gradients) return;
    for (const Observation& seen : step.record.observations) {
      if (step.rank->catalog[seen.tensor].kind == Kind::kLocalGrad) {
        visit(step.rank->places[seen.tensor].tensor, seen.summary);
      }
    }
  }

  std::optional<Odd> FindOdd(const ClosedStep& step) {
    across_.assign(step.roster->tensors().size(), {});
    for (const RankStep& rank : step.ranks) {
      ForEachOwn(rank, [&](uint32_t tensor, const Summary& summary) {
        Across& across = across_[tensor];
        ++across.holders;
        across.second = std::max(across.second, std::min(across.top, summary.abs_max()));
        if (summary.abs_max() > across.top)
          across = {rank.rank, summary.abs_max(), across.second, across.holders};
      });
    }
    const Across* worst = nullptr;
    for (const Across& across : across_) {
      const double bar =
          worst != nullptr ? worst->top / worst->second : kElementFactor * rank_outlier_factor_;
      if (across.second > 0 && across.top > bar * across.second) worst = &across;
    }
    if (worst == nullptr) return OddNorm(step);
    return Odd{worst->top_rank, worst->top / worst->second,
               step.roster->tensors()[worst - across_.data()].name};
  }

  // Over the tensors that all of these ranks hold.
  std::optional<Odd> OddNorm(const ClosedStep& step) const {
    std::vector<std::pair<double, const Rank*>> norms;
    for (const RankStep& rank : step.ranks) {
      double squares = 0;
      ForEachOwn(rank, [&](uint32_t tensor, const Summary& s) {
        if (across_[tensor].holders == step.ranks.size()) {
          squares += (s.mean * s.mean + s.std * s.std) * static_cast<double>(s.count);
        }
      });
      norms.emplace_back(std::sqrt(squares), rank.rank);
    }
    std::sort(norms.begin(), norms.end());
    const double factor = rank_outlier_factor_;
    const double runner_up = norms[norms.size() - 2].first;
    if (runner_up > 0 && norms.back().first > factor * runner_up) {
      return Odd{norms.back().second, norms.back().first / runner_up};
    }
    // With only two ranks, a norm that is too small cannot be told from one that is too large.
    if (norms.size() > 2 && norms[0].first * factor < norms[1].first) {
      return Odd{norms[0].second, norms[0].first / norms[1].first};
    }
    return std::nullopt;
  }

  const double rank_outlier_factor_;
  std::vector<Across> across_;
  std::deque<Occasion> occasions_;
  int64_t last_odd_ = 0;
  int64_t latest_ = 0;
};

}  // namespace

RuleEntry RankOutlierEntry() { return {Make<RankOutlierRule>, {kFactor}}; }

}  // namespace gradwatch::daemon

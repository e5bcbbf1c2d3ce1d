// duplicate_data (warning): ranks that are meant to have different batches keep getting the same.
#include <cmath>
#include <map>

#include "absl/strings/str_cat.h"
#include "daemon/incidents/wording.h"
#include "daemon/rules/rules.h"
#include "daemon/rules/streak.h"

namespace gradwatch::daemon {
namespace {

bool IsOfPass(const RankStep& step, const Observation& seen) {
  const Kind kind = step.rank->catalog[seen.tensor].kind;
  return kind == Kind::kActivation || kind == Kind::kActivationGrad;
}

std::vector<uint32_t> FingerprintsOfPasses(const RankStep& step) {
  std::vector<uint32_t> all;
  for (const Observation& seen : step.record.observations) {
    if (IsOfPass(step, seen)) all.push_back(seen.summary.fingerprint);
  }
  return all;
}

// Compares two ranks with equal inputs. A model may give each rank another part of its input, and
// then the passes differ. The passes also differ under dropout, if the ranks' random numbers
// differ.
bool DoTheSameWork(const RankStep& a, const RankStep& b) {
  const std::vector<uint32_t> ours = FingerprintsOfPasses(a);
  const std::vector<uint32_t> theirs = FingerprintsOfPasses(b);
  return ours == theirs || (a.record.random != b.record.random && !ours.empty() &&
                            !theirs.empty() && ours.front() == theirs.front());
}

class DuplicateDataRule final : public Rule {
 public:
  std::string_view name() const override { return "duplicate_data"; }
  bool inherits() const override { return false; }
  int64_t clear_steps() const override { return kLooks; }

  Answer Check(const ClosedStep& step) override {
    CompareWithOtherNodes(step);
    std::map<std::pair<uint32_t, uint32_t>, std::vector<const RankStep*>> alike;
    for (const RankStep& each : step.ranks) {
      if (const auto& mark = each.record.batch) {
        alike[{mark->group, mark->fingerprint}].push_back(&each);
        spans_nodes_ = mark->ranks > step.ranks.size();
      }
    }
    if (alike.empty() || step.overflow()) return Unknown{};
    std::vector<uint32_t> ranks;
    std::optional<uint32_t> fingerprint;
    for (const auto& [key, holders] : alike) {
      if (fingerprint || holders.size() < 2 || !DoTheSameWork(*holders[0], *holders[1])) continue;
      for (const RankStep* each : holders) ranks.push_back(each->rank->number);
      fingerprint = key.second;
    }
    // An input that never changes is no batch of data.
    const bool is_new = std::exchange(fingerprint_, fingerprint) != fingerprint;
    looks_.Count(fingerprint && is_new, PointOf(step));
    if (looks_.length >= kLooks) {
      return Describe(step, looks_.first, absl::StrCat("on ", RankList(ranks)),
                      "their inputs were equal, bit for bit");
    }
    if (like_job_.length >= kStepsLikeJob) {
      return Describe(step, like_job_.first, "on all of the job's nodes",
                      "the mean loss of this node's ranks is always that of the whole job");
    }
    return looks_.length + like_job_.length == 0 ? Answer(Clear{}) : Unknown{};
  }

 private:
  static constexpr uint64_t kLooks = 3;
  static constexpr uint64_t kStepsLikeJob = 30;

  // Finds nodes that all draw the same data, as when a sampler is given the local rank. Losses that
  // are equal on this node's ranks may have been averaged, so they do not count.
  void CompareWithOtherNodes(const ClosedStep& step) {
    const Observation* const own = step.Largest(Kind::kLoss, &Summary::mean);
    if (own == nullptr || step.partial || !step.loss || step.overflow()) return;
    const Summary& losses = own->summary;
    like_job_.Count(spans_nodes_ && !step.apart && losses.count == std::ssize(step.ranks) &&
                        losses.std > 1e-4 * losses.abs_mean &&
                        std::fabs(losses.mean - *step.loss) < 1e-4 * losses.std,
                    PointOf(step));
  }

  static Finding Describe(const ClosedStep& step, Point first, std::string where,
                          const char* sign) {
    return {.kind = IncidentKind::kDuplicateData,
            .severity = Severity::kWarning,
            .first = first,
            .before = PointOf(step),
            .began = std::move(where),
            .evidence = absl::StrCat("data-parallel ranks keep drawing the same batches: ", sign,
                                     ", so the batch is smaller than it seems"),
            .advice = "give the sampler, or the dataset's seed, each rank's global number"};
  }

  Streak looks_;
  Streak like_job_;
  std::optional<uint32_t> fingerprint_;
  bool spans_nodes_ = false;
};

}  // namespace

RuleEntry DuplicateDataEntry() { return {Make<DuplicateDataRule>}; }

}  // namespace gradwatch::daemon

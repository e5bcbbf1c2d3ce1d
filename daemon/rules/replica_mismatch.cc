// replica_mismatch: copies that must be equal are not. It is critical for data-parallel copies, and
// a warning for others and for those that nothing is known to keep equal. The vote detects it on
// every node; the fingerprints here name it.
#include <algorithm>
#include <map>
#include <utility>
#include <vector>

#include "absl/strings/str_cat.h"
#include "daemon/incidents/wording.h"
#include "daemon/rules/rules.h"

namespace gradwatch::daemon {
namespace {

// The first tensor of a kind whose copies on this node differ, and the ranks outside the majority.
std::optional<Origin> FindDifference(const ClosedStep& step, Kind kind) {
  std::map<uint32_t, std::map<uint32_t, std::vector<const Rank*>>> pieces;  // Then by fingerprint.
  std::map<uint32_t, const TensorInfo*> infos;
  for (const auto& [rank, record] : step.ranks) {
    for (const Observation& seen : record.observations) {
      const TensorInfo& tensor = rank->catalog[seen.tensor];
      if (tensor.kind != kind || tensor.copies < 2 || tensor.may_differ) continue;
      pieces[rank->places[seen.tensor].piece][seen.summary.fingerprint].push_back(rank);
      infos[rank->places[seen.tensor].piece] = &tensor;
    }
  }
  for (const auto& [piece, versions] : pieces) {
    if (versions.size() < 2) continue;
    Origin origin{.phase = kind == Kind::kParam ? Phase::kParameter : Phase::kReduced,
                  .tensor = infos[piece]->name};
    size_t holders = 0;
    for (const auto& [fingerprint, ranks] : versions) holders += ranks.size();
    const auto is_majority = [&](const auto& version) {
      return 2 * version.second.size() > holders;
    };
    if (std::none_of(versions.begin(), versions.end(), is_majority)) return origin;
    for (const auto& version : versions) {
      if (is_majority(version)) continue;
      for (const Rank* rank : version.second) origin.ranks.push_back(rank->number);
    }
    std::sort(origin.ranks.begin(), origin.ranks.end());
    origin.host = step.roster->ranks().at(origin.ranks.front()).host;
    return origin;
  }
  return std::nullopt;
}

// Whether a rank has stopped collecting. A shim whose vote does not count such ranks shows them
// only by their goodbye.
bool HasGivenUp(const ClosedStep& step) {
  if (step.roster == nullptr) return false;
  return std::ranges::any_of(step.roster->ranks(), [&](const auto& entry) {
    return entry.second.goodbye && std::cmp_less_equal(entry.second.next_sequence, step.sequence);
  });
}

// Whether no wrapper has made the gradients equal. The optimizer may reduce them, or nothing does,
// as in local SGD.
bool HasUnreducedGradients(const ClosedStep& step) {
  return std::ranges::any_of(step.roster->tensors(), [](const TensorInfo& tensor) {
    return tensor.kind == Kind::kGrad && tensor.may_differ;
  });
}

// Whether the weight's copies are on ranks that each hold another part of the model.
bool IsSharedByShards(const ClosedStep& step, const std::string& weight) {
  const std::optional<uint32_t> id = step.roster->Find(Kind::kGrad, weight);
  return id && !step.roster->tensors()[*id].data_parallel;
}

class ReplicaRule final : public Rule {
 public:
  std::string_view name() const override { return "replica_mismatch"; }
  bool inherits() const override { return false; }
  int64_t reach() const override {
    return has_copies_ ? SequenceOf(weights_seen_equal_) : kNoReach;
  }

  Answer Check(const ClosedStep& step) override {
    if (!step.vote || !step.vote->compared_copies() || HasGivenUp(step)) return Unknown{};
    const bool read_weights = step.Has(Kind::kParam) && !step.bad_loss;
    if (read_weights) {
      has_copies_ = std::ranges::any_of(step.roster->tensors(), [](const TensorInfo& tensor) {
        return tensor.kind == Kind::kParam && tensor.copies > 1 && !tensor.may_differ;
      });
    }
    if (step.apart ? read_weights && FindDifference(step, Kind::kParam)
                   : step.vote->data_parallel_mismatch || step.vote->other_copies_mismatch) {
      const bool unreduced = HasUnreducedGradients(step);
      const Severity severity = step.vote->data_parallel_mismatch && !unreduced
                                    ? Severity::kCritical
                                    : Severity::kWarning;
      if (!finding_ || severity > finding_->severity) {
        Begin(step, read_weights, severity);
        if (unreduced) AllowForDesign();
        if (IsSharedByShards(step, finding_->origin.tensor)) BlameMissingSum();
      }
      weights_differ_ |= read_weights;
    } else if (read_weights || !weights_differ_) {
      // Weights are read only now and then, so they count as different until a reading finds them
      // equal.
      finding_.reset();
      have_met_again_ |= std::exchange(weights_differ_, false);
      if (read_weights) weights_seen_equal_ = previous_;
    }
    previous_ = PointOf(step);
    return finding_ ? Answer(*finding_) : Clear{};
  }

 private:
  void Begin(const ClosedStep& step, bool read_weights, Severity severity) {
    std::optional<Origin> origin = FindDifference(step, Kind::kParam);
    const bool in_weights = origin.has_value();
    if (!origin) origin = FindDifference(step, Kind::kGrad);
    const bool maybe_weights = in_weights || (!origin && read_weights);
    const std::optional<Point> clean = maybe_weights ? weights_seen_equal_ : previous_;
    std::string began = "between ranks on different nodes, so no tensor can be named";
    if (origin) {
      began = absl::StrCat(
          origin->ranks.empty() ? "" : RankList(origin->ranks) + " on " + origin->host + ", ",
          in_weights ? "in the weight " : "in the gradient of ", Quoted(origin->tensor),
          origin->ranks.empty() ? "; gradwatch cannot tell which copy is the odd one" : "");
    }
    finding_ = {
        .kind = IncidentKind::kReplicaMismatch,
        .severity = severity,
        .first = PointOf(step),
        .before = clean,
        .harmful = true,
        .needs_restart = true,
        .origin = origin.value_or(Origin{}),
        .began = began,
        .evidence =
            severity != Severity::kCritical ? "copies of a shared tensor differ"
            : in_weights
                ? "data-parallel copies differ, so the ranks are training different models"
                : "data-parallel copies differ: either the ranks are training different models, or "
                  "watch.step was called on a micro-batch, before the gradients were reduced",
        .advice = maybe_weights
                      ? "once every rank clips and steps alike"
                      : "once watch.step is called once for each update, not for each micro-batch, "
                        "and the last backward before it is outside no_sync"};
  }

  // Copies that updates had kept equal, and that then part for the first time, are harmed.
  void AllowForDesign() {
    if (weights_seen_equal_ && !have_met_again_) {
      finding_->evidence = "the ranks had kept their weights equal, and now train different models";
      finding_->advice = "once every rank reduces, clips and steps alike";
      return;
    }
    finding_->harmful = finding_->needs_restart = false;
    finding_->evidence = "neither the ranks' gradients nor their weights are equal";
    finding_->advice =
        "nothing if that is by design, as in local SGD; if not, average the gradients before each "
        "update";
  }

  void BlameMissingSum() {
    finding_->evidence =
        "ranks that split the model each have a copy of it, and the copies drift apart, most "
        "likely because each rank has only its own part of the gradient";
    finding_->advice =
        absl::StrCat(finding_->needs_restart ? "but first " : "",
                     "sum its gradient over those ranks, such as the tensor-parallel group, before "
                     "each update");
  }

  std::optional<Finding> finding_;
  bool weights_differ_ = false;
  bool have_met_again_ = false;
  bool has_copies_ = false;
  std::optional<Point> previous_;
  std::optional<Point> weights_seen_equal_;
};

}  // namespace

RuleEntry ReplicaEntry() { return {Make<ReplicaRule>}; }

}  // namespace gradwatch::daemon

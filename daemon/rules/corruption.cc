// corruption (warning): the two runs that activation checkpointing made of a block differ.
#include "absl/strings/str_cat.h"
#include "daemon/incidents/wording.h"
#include "daemon/rules/rules.h"

namespace gradwatch::daemon {
namespace {

class CorruptionRule final : public Rule {
 public:
  std::string_view name() const override { return "corruption"; }
  bool inherits() const override { return false; }
  int64_t clear_steps() const override { return 1; }

  Answer Check(const ClosedStep& step) override {
    std::optional<Finding> found;
    const Audit* least = nullptr;
    for (const auto& [rank, record] : step.ranks) {
      if (!record.audit || record.audit->learning) continue;
      const Audit& audit = *record.audit;
      if (least == nullptr || ShareOf(audit) < ShareOf(*least)) least = &audit;
      if (audit.differing.empty()) continue;
      if (found) {
        found->origin.ranks.push_back(rank->number);
      } else {
        found = Describe(step, *rank, audit.differing);
      }
    }
    if (least == nullptr) return Unknown{};
    NoteCoverage(*least);
    if (!found) return Clear{};
    if (found->origin.ranks.size() > 1) {
      found->began += "; in all, " + RankList(found->origin.ranks);
      found->advice =
          "on several ranks at once it is seldom the hardware: look for a kernel, or a random "
          "number, that does not repeat";
    }
    return *found;
  }

  std::vector<Measure> measures() const override {
    return {{"audit_coverage", "The share of the matrix layers that the audit compares.", share_}};
  }

  std::string_view unseen() const override { return unseen_; }
  std::string TakeNotice(bool /*ended*/) override { return std::exchange(notice_, {}); }

 private:
  static double ShareOf(const Audit& audit) {
    return static_cast<double>(audit.covered) / std::max(audit.layers, 1U);
  }

  static Finding Describe(const ClosedStep& step, const Rank& rank, const std::string& tensor) {
    const std::string block(ModuleOf(tensor));
    std::string layer = tensor.substr(std::min(block.size() + 1, tensor.size()));
    const bool is_input = layer.ends_with(" input]");
    layer.resize(std::min(layer.rfind(is_input ? ' ' : ']'), layer.size()));
    return {.kind = IncidentKind::kCorruption,
            .severity = Severity::kWarning,
            .first = PointOf(step),
            .before = PointBefore(PointOf(step)),
            .origin = {{rank.number}, rank.host, Phase::kForward, block},
            .began = absl::StrCat("rank ", rank.number, " on ", rank.host, " (", rank.device,
                                  "), in ", Quoted(block)),
            .evidence = absl::StrCat(
                "activation checkpointing ran it twice, and the ", is_input ? "input" : "output",
                " of ", Quoted(layer.empty() ? block : layer),
                " differed, though the two runs had been equal in earlier audits"),
            .advice = absl::StrCat("have ", rank.host,
                                   " checked, and drain it if this comes again; steps between "
                                   "audits may have wrong bits too")};
  }

  // The coverage is logged once, since a mixture's experts come and go.
  void NoteCoverage(const Audit& audit) {
    if (std::exchange(share_, ShareOf(audit))) return;
    notice_ = absl::StrCat("the audit covers ", audit.covered, " of ", audit.layers,
                           " layers that multiply by a matrix (", std::lround(100 * *share_), "%)");
    if (!audit.left_out.empty()) {
      notice_ += "; it leaves out what does not repeat: " + audit.left_out;
    } else if (audit.covered == 0) {
      notice_ += "; it needs activation checkpointing, outside compiled code";
    }
    if (*share_ < 1) unseen_ = "some wrong bits: " + notice_;
  }

  std::optional<double> share_;
  std::string notice_;
  std::string unseen_;
};

}  // namespace

RuleEntry CorruptionEntry() { return {Make<CorruptionRule>}; }

}  // namespace gradwatch::daemon

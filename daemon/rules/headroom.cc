// headroom (warning): values are near the top of their format, or much of the gradient underflows.
#include "daemon/merge/headroom.h"

#include "absl/strings/str_cat.h"
#include "daemon/incidents/wording.h"
#include "daemon/rules/rules.h"

namespace gradwatch::daemon {
namespace {

constexpr Setting kShare{"headroom_share", 0.5, 0, 1};
constexpr Setting kUnderflowShare{"underflow_share", 0.25, 0, 1};

constexpr int kUnderflowSteps = 20;

class HeadroomRule final : public Rule {
 public:
  explicit HeadroomRule(const Settings& settings)
      : settings_(settings),
        headroom_share_(settings[kShare]),
        underflow_share_(settings[kUnderflowShare]) {}

  std::string_view name() const override { return "headroom"; }
  // Values that hover around the limit are one episode.
  int64_t clear_steps() const override { return 200; }

  Answer Check(const ClosedStep& step) override {
    if (step.overflow() || !step.finished || step.tensors.empty()) return Unknown{};
    if (!episode_ || step.sequence >= last_ + clear_steps()) episode_.reset();
    std::optional<Finding> finding = NearTheTop(step);
    if (std::optional<Finding> underflow = Underflows(step); !finding)
      finding = std::move(underflow);
    if (!finding) return Clear{};
    if (!episode_) episode_ = PointOf(step);
    last_ = step.sequence;
    finding->kind = IncidentKind::kHeadroom;
    finding->severity = Severity::kWarning;
    finding->first = *episode_;
    finding->before = PointOf(step);
    return *finding;
  }

 private:
  // Names the first such tensor in execution order, since that tensor feeds the others.
  std::optional<Finding> NearTheTop(const ClosedStep& step) const {
    for (const Observation& seen : step.tensors) {
      // A loss scaler drives its gradients to the top on purpose, as fp8 recipes do their tensors.
      if (seen.scaled || !seen.known_dtype || SizeOf(seen.dtype) == 1) continue;
      const double share = ShareOfRange(seen, 1);
      const TensorInfo& tensor = step.roster->tensors()[seen.tensor];
      // A value at the very top of the format belongs to a mask.
      if (share < headroom_share_ || share >= 1 || tensor.kind == Kind::kInput ||
          tensor.kind == Kind::kBuffer || settings_.Silences(tensor.name)) {
        continue;
      }
      return Finding{
          .origin = {.phase =
                         PassOf(tensor.kind) == Pass::kForward ? Phase::kForward : Phase::kUnknown,
                     .tensor = tensor.name},
          .began =
              absl::StrCat("in the ", std::string(NameOf(tensor.kind)), " ", Quoted(tensor.name)),
          .evidence =
              absl::StrCat("it reached ", Number(seen.summary.abs_max()), ", ", Number(100 * share),
                           "% of the largest ", std::string(NameOf(seen.dtype))),
          .advice =
              "it will overflow if it grows: run that module in bf16 or fp32, or normalise it"};
    }
    return std::nullopt;
  }

  std::optional<Finding> Underflows(const ClosedStep& step) {
    double lost = 0;
    double nonzero = 0;
    for (const Observation& seen : step.tensors) {
      uses_fp16_ |= seen.dtype == DType::kFloat16;
      const Kind kind = step.roster->tensors()[seen.tensor].kind;
      // Once unscaled, a gradient no longer shows what fp16 had to hold.
      if ((kind == Kind::kGrad || kind == Kind::kLocalGrad) && (seen.scaled || !step.loss_scale)) {
        lost += static_cast<double>(seen.summary.underflow);
        nonzero += static_cast<double>(seen.summary.count - seen.summary.zeros);
      }
    }
    if (nonzero == 0) return std::nullopt;
    const bool much = (uses_fp16_ || step.loss_scale) && lost > underflow_share_ * nonzero;
    underflow_steps_ = much ? underflow_steps_ + 1 : 0;
    if (underflow_steps_ < kUnderflowSteps) return std::nullopt;
    return Finding{
        .began = "in the gradients",
        .evidence = absl::StrCat(Number(100 * lost / nonzero),
                                 "% of the gradient's elements would round to zero in fp16 or fp8"),
        .advice = "raise the loss scale, or train in bf16"};
  }

  const Settings& settings_;
  const double headroom_share_;
  const double underflow_share_;
  std::optional<Point> episode_;
  int64_t last_ = 0;
  bool uses_fp16_ = false;
  int64_t underflow_steps_ = 0;
};

}  // namespace

RuleEntry HeadroomEntry() { return {Make<HeadroomRule>, {kShare, kUnderflowShare}}; }

}  // namespace gradwatch::daemon

// dead_gradient (warning): a trainable tensor's gradient stays absent, zero or vanishing. A side
// branch that the loss has never used is only noted.
#include <set>
#include <vector>

#include "absl/strings/ascii.h"
#include "absl/strings/str_cat.h"
#include "daemon/incidents/wording.h"
#include "daemon/rules/rules.h"

namespace gradwatch::daemon {
namespace {

constexpr Setting kDeadSteps{"dead_gradient_steps", 30, 0, 1e9};

// Of the job's norm. Far below rounding noise, which some gradients (a key's bias) consist of.
constexpr double kVanishing = 1e-14;

bool IsOutsideModel(const std::string& name) {
  return name.starts_with("optimizer") && name.find(".params.") != std::string::npos;
}

std::string WithoutDigits(std::string name) {
  std::erase_if(name, absl::ascii_isdigit);
  return name;
}

class DeadGradientRule final : public Rule {
 public:
  explicit DeadGradientRule(const Settings& settings)
      : settings_(settings), dead_gradient_steps_(settings[kDeadSteps]) {}

  std::string_view name() const override { return "dead_gradient"; }

  Answer Check(const ClosedStep& step) override {
    if (step.ranks.empty()) return Unknown{};
    const std::vector<TensorInfo>& tensors = step.roster->tensors();
    states_.resize(tensors.size());
    // With no gradient at all, the not_learning rule has more to say.
    const bool looked = step.grad_norm > 0 && !step.bad_gradient && !step.partial;
    if (looked) Update(step);
    NoteUnheld(step);

    const State* first = nullptr;
    size_t dead = 0;
    for (State& state : states_) {
      if (static_cast<double>(state.steps) < dead_gradient_steps_) continue;
      if (!state.is_judged) JudgeUse(tensors);
      if (state.unheld || (state.is_aside && !state.has_lived)) continue;
      if (settings_.Silences(tensors[&state - states_.data()].name)) continue;
      if (dead++ == 0 || state.steps > first->steps) first = &state;
    }
    if (first == nullptr) return looked ? Answer(Clear{}) : Unknown{};
    const std::string& name = tensors[first - states_.data()].name;
    return Finding{
        .kind = IncidentKind::kDeadGradient,
        .severity = Severity::kWarning,
        .first = first->since,
        .before = PointOf(step),
        .origin = {.tensor = name},
        .began = absl::StrCat("in ", Quoted(name),
                              dead > 1 ? " and " + Counted(dead - 1, "other tensor") : ""),
        .evidence = absl::StrCat("its gradient has been ", first->how, " for ",
                                 Counted(first->steps, "step")),
        .advice = IsOutsideModel(name)
                      ? "the optimizer holds this weight and the model does not; build the "
                        "optimizer after the model's last change"
                      : "look for a detach, or a reentrant checkpoint whose input needs no "
                        "gradient; if it is unused on purpose, freeze it"};
  }

  std::string_view unseen() const override { return unused_; }

 private:
  struct State {
    uint64_t steps = 0;
    Point since;
    const char* how = "";
    int64_t counted_at = INT64_MIN;
    bool has_lived = false;  // It has had a gradient, if only of zeros.
    bool unheld = false;     // No optimizer holds it, as with a target network.
    bool is_judged = false;
    bool is_aside = false;
  };

  void NoteUnheld(const ClosedStep& step) {
    for (const auto& [rank, record] : step.ranks) {
      if (!record.obstacles) continue;
      for (size_t id = 0; id < rank->places.size(); ++id)
        states_[rank->places[id].tensor].unheld = false;
      for (const uint32_t id : record.obstacles->no_optimizer)
        states_[rank->places[id].tensor].unheld = true;
    }
  }

  // A cut in the trunk leaves nothing alive before it, and one in a block leaves that block's
  // twins alive. What is left is a branch, such as a pooler.
  void JudgeUse(const std::vector<TensorInfo>& tensors) {
    std::set<std::string> alive;
    for (size_t id = 0; id < tensors.size(); ++id) {
      if (states_[id].has_lived) alive.insert(WithoutDigits(tensors[id].name));
    }
    bool after_live = false;
    for (size_t id = 0; id < tensors.size(); ++id) {
      State& state = states_[id];
      const std::string& name = tensors[id].name;
      const bool in_module = name.find('.') != std::string::npos;
      after_live |= state.has_lived && in_module;
      if (static_cast<double>(state.steps) < dead_gradient_steps_) continue;
      state.is_judged = true;
      state.is_aside = (after_live || !in_module) && !IsOutsideModel(name) &&
                       !alive.contains(WithoutDigits(name));
      if (state.is_aside && !state.has_lived && !state.unheld && unused_.empty()) {
        unused_ = absl::StrCat("some gradients: the loss does not use ", Quoted(name));
      }
    }
  }

  void Update(const ClosedStep& step) {
    const auto count = [&](uint32_t tensor, const char* how) {
      State& state = states_[tensor];
      if (std::exchange(state.counted_at, step.sequence) == step.sequence) return;
      if (how == nullptr) {
        state.steps = 0;
        return;
      }
      if (state.steps++ == 0) state.since = PointOf(step);
      state.how = how;
    };
    const uint32_t voters = step.vote ? step.vote->voters : 0;
    for (const Observation& observation : step.tensors) {
      const TensorInfo& tensor = step.roster->tensors()[observation.tensor];
      if (tensor.kind != Kind::kGrad) continue;
      // One node's shards of a live tensor may well be zero: rows of tokens that never came.
      const bool whole = step.ranks.size() >= voters || tensor.copies >= voters;
      const double largest = observation.summary.abs_max();
      const bool dead =
          whole && observation.summary.count > 0 && largest <= kVanishing * *step.grad_norm;
      states_[observation.tensor].has_lived = true;
      count(observation.tensor, !dead ? nullptr : largest == 0 ? "zero" : "vanishing");
    }
    for (const auto& [rank, record] : step.ranks) {
      for (const uint32_t id : record.absent) {
        if (rank->catalog[id].kind == Kind::kGrad) count(rank->places[id].tensor, "absent");
      }
    }
    // A gradient that has long been neither reported nor absent belongs to a frozen weight.
    for (State& state : states_) {
      if (step.sequence > state.counted_at + 1000) state.steps = 0;
    }
  }

  const Settings& settings_;
  const double dead_gradient_steps_;
  std::vector<State> states_;
  std::string unused_;
};

}  // namespace

RuleEntry DeadGradientEntry() { return {Make<DeadGradientRule>, {kDeadSteps}}; }

}  // namespace gradwatch::daemon

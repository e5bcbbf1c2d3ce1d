#include "daemon/replay/columns.h"

#include <algorithm>
#include <vector>

#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "base/names.h"
#include "daemon/incidents/wording.h"

namespace gradwatch::daemon {
namespace {

// A name's lower-case words: "train/GradNorm" has train, grad and norm.
class Words {
 public:
  explicit Words(std::string_view name) {
    // Weights & Biases puts the run's name before " - ".
    if (const size_t dash = name.rfind(" - "); dash != std::string_view::npos)
      name.remove_prefix(dash + 3);
    for (size_t i = 0; i < name.size(); ++i) {
      if (!absl::ascii_isalnum(name[i])) continue;
      const bool begins = i == 0 || !absl::ascii_isalnum(name[i - 1]) ||
                          (absl::ascii_isupper(name[i]) && absl::ascii_islower(name[i - 1]));
      if (begins) words_.emplace_back();
      words_.back() += absl::ascii_tolower(name[i]);
    }
  }

  using List = std::initializer_list<std::string_view>;

  bool Any(List list) const {
    return std::any_of(words_.begin(), words_.end(),
                       [&](const std::string& word) { return In(word, list); });
  }
  bool Any(bool (*test)(std::string_view)) const { return std::ranges::any_of(words_, test); }
  bool Only(List list) const {
    return !words_.empty() && std::all_of(words_.begin(), words_.end(),
                                          [&](const std::string& word) { return In(word, list); });
  }
  bool EndsIn(List list) const { return !words_.empty() && In(words_.back(), list); }

 private:
  static bool In(std::string_view word, List list) {
    return std::find(list.begin(), list.end(), word) != list.end();
  }

  std::vector<std::string> words_;
};

int StepFit(const Words& words) {
  const Words::List names = {"step", "steps", "globalstep", "iteration",
                             "iter", "iters", "it",         "updates"};
  if (words.Any({"timesteps"}) && words.Only({"timesteps", "time", "total", "num"})) return 2;
  if (words.Any({"kimg"})) return 1;
  if (words.Any(
          {"per", "time", "ms", "total", "skipped", "nan", "warmup", "loss", "save", "logging"}))
    return 0;
  if (words.Any({"global", "globalstep"}) && words.Any(names)) return kPlainFit + 1;
  if (words.Any(names) &&
      words.Only({"step", "steps", "iteration", "iter", "iters", "it", "updates", "num", "no",
                  "number", "train", "training", "trainer", "current"})) {
    return kPlainFit;
  }
  return words.EndsIn({"step", "iteration", "iter"}) ? 3
         : words.Only({"s", "batch", "iterations"})  ? 1
                                                     : 0;
}

int EpochFit(std::string_view name, const Words& words) {
  if (words.Any({"epoch", "ep"}) && words.Only({"epoch", "ep", "train", "training"})) return 2;
  // "Starting epoch", but not "train_loss_epoch".
  const bool ends_phrase = absl::EndsWithIgnoreCase(std::string(name), " epoch");
  return ends_phrase && !words.Any({"per", "loss", "time", "max", "total", "this"}) ? 1 : 0;
}

int LossFit(const Words& words) {
  if (words.Only({"train"})) return 1;
  if (!words.Any({"loss", "trl", "trainloss"}) ||
      words.Any({"scale", "scaler", "ppl", "weight", "coef", "coeff", "type", "scores", "signs"})) {
    return 0;
  }
  if (words.Only({"loss", "trl"})) return kPlainFit + 1;
  if (words.Only({"loss", "trainloss", "train", "training", "lm", "total", "step", "batch"}))
    return kPlainFit;
  // The policy gradient, beside which RL logs its penalties.
  if (words.Any({"pg"})) return 4;
  return words.Any({"epoch", "avg", "mean", "aux", "z", "balancing"}) ? 2 : 3;
}

int NormFit(const Words& words) {
  if (words.Any({"param", "params", "weight", "update", "clip", "clipped"})) return 0;
  if (words.Only({"norm"})) return 2;
  const bool is_norm =
      words.Any({"gradnorm", "gnorm", "grdn", "gradientnorm"}) ||
      (words.Any({"grad", "grads", "gradient", "gradients"}) && words.Any({"norm"}));
  if (!is_norm) return 0;
  return words.Only({"gradnorm", "gnorm", "grdn", "gradientnorm", "grad", "grads", "gradient",
                     "gradients", "norm", "train", "training", "global", "total", "optim", "l2",
                     "2", "0"})
             ? 3
             : 1;
}

// "'a', 'b' or 'c'", with another word in place of "or".
std::string Listed(std::vector<std::string> names, const char* word) {
  constexpr size_t kListed = 12;
  for (std::string& name : names) name = "'" + name.substr(0, 80) + "'";
  if (names.size() > kListed) {
    names[kListed] = Counted(names.size() - kListed, "other");
    names.resize(kListed + 1);
  }
  const std::string last = names.back();
  names.pop_back();
  return names.empty() ? last : absl::StrCat(absl::StrJoin(names, ", "), " ", word, " ", last);
}

// "actor/" of "actor/pg_loss".
std::string_view Section(std::string_view name) { return name.substr(0, name.rfind('/') + 1); }

}  // namespace

bool IsEvaluationLabel(std::string_view word) {
  // This runs on every word of a log, and most words fail here.
  const char first = word.empty() ? ' ' : absl::ascii_tolower(word[0]);
  if (first != 'v' && first != 'e' && first != 't') return false;
  constexpr absl::string_view kLabels[] = {"val",        "valid", "validation", "validate",
                                           "validating", "eval",  "evaluation", "evaluate",
                                           "evaluating", "test",  "testing"};
  return std::ranges::any_of(kLabels, [&](absl::string_view label) {
    return absl::EqualsIgnoreCase({word.data(), word.size()}, label);
  });
}

int Fit(std::string_view name, size_t role, const ColumnChoice& choice) {
  if (!choice[role].empty()) {
    if (name == choice[role]) return 2;
    return absl::EqualsIgnoreCase(std::string(name), choice[role]) ? 1 : 0;
  }
  const Words words(name.substr(0, kMaxNameBytes));
  if (words.Any(IsEvaluationLabel) || words.Any({"best", "min"})) return 0;
  if (words.EndsIn({"std", "num", "count"}) && name.find('/') != std::string_view::npos) return 0;
  if (role == kStepRole) return StepFit(words);
  if (role == kEpochRole) return EpochFit(name, words);
  if (words.Any({"max"})) return 0;
  if (role == kLossRole) return LossFit(words);
  if (role == kNormRole) return NormFit(words);
  if (role == kScaleRole) {
    const bool logarithm = words.Any({"lg", "log", "log2"});
    return words.Any({"loss"}) && words.Any({"scale"}) && !logarithm ? 1 : 0;
  }
  return words.Any({"lr"}) || (words.Any({"learning"}) && words.Any({"rate"})) ? 1 : 0;
}

bool LooksAdversarialOrRl(std::span<const std::string> names, std::string_view loss) {
  if (Words(loss).Any({"pg", "policy", "actor", "act", "critic", "cri", "vf", "generator", "gen",
                       "g", "discriminator", "disc", "d"})) {
    return true;
  }
  const auto any = [&](Words::List list) {
    return std::ranges::any_of(names, [&](const std::string& name) {
      return Words(name.substr(0, kMaxNameBytes)).Any(list);
    });
  };
  // DPO logs the reward of the chosen answer, and its loss is meant to fall.
  return any({"reward", "rew", "rollout", "discriminator"}) && !any({"chosen"});
}

absl::Status AskForLoss(std::span<const std::string> names) {
  std::vector<std::string> candidates;
  std::vector<std::string> evaluation_losses;
  for (const std::string& name : names) {
    const Words words(name.substr(0, kMaxNameBytes));
    bool other = name.empty() || words.Any({"metrics", "time", "timestamp", "data", "mem", "memory",
                                            "eta", "elapsed"});
    for (size_t role = 0; role < kRoles; ++role) {
      other |= role != kLossRole && Fit(name, role, {}) > 0;
    }
    if (!words.Any(IsEvaluationLabel)) {
      if (!other) candidates.push_back(name);
    } else if (words.Any({"loss"})) {
      evaluation_losses.push_back(name);
    }
  }
  if (candidates.empty()) candidates = evaluation_losses;
  return absl::InvalidArgumentError(absl::StrCat(
      "it has no rows with a loss or a gradient norm; if they go by other names, give --step, "
      "--loss and --grad-norm",
      candidates.empty() ? "" : ". Is the loss " + Listed(candidates, "or") + "?"));
}

absl::StatusOr<ColumnPositions> ChooseColumns(std::span<const std::string> names,
                                              const ColumnChoice& choice) {
  ColumnPositions positions;
  for (size_t role = 0; role < kRoles; ++role) {
    const std::string flag(kRoleFlags[role]);
    int best = 0;
    std::vector<std::string> rivals;
    for (size_t i = 0; i < names.size(); ++i) {
      int fit = 2 * Fit(names[i], role, choice);
      // Of two networks' norms, the one beside the loss.
      if (fit > 0 && role == kNormRole && positions[kLossRole]) {
        fit += Section(names[i]) == Section(names[*positions[kLossRole]]) ? 1 : 0;
      }
      if (fit > best) {
        best = fit;
        positions[role] = i;
        rivals.clear();
      }
      if (fit == best && best > 0) rivals.push_back(names[i]);
    }
    if (rivals.size() > 1 && (role == kLossRole || role == kNormRole)) {
      return absl::InvalidArgumentError(absl::StrCat(
          rivals.size() == 2 ? "both " : "each of ", Listed(rivals, "and"), " could be the ",
          std::string(kRoleNames[role]), "; choose one with ", flag));
    }
    if (best == 0 && !choice[role].empty() && choice[role] != "none") {
      return absl::InvalidArgumentError(
          flag + ": " + NoSuch("column", choice[role], {names.begin(), names.end()}));
    }
  }
  return positions;
}

}  // namespace gradwatch::daemon

#include <filesystem>
#include <nlohmann/json.hpp>

#include "absl/strings/str_cat.h"
#include "base/status.h"
#include "daemon/cli/commands.h"
#include "daemon/cli/selection.h"
#include "daemon/cli/terminal.h"
#include "daemon/incidents/wording.h"
#include "daemon/views/difference.h"

namespace gradwatch::daemon {
namespace {

struct Compared {
  Selected selected;
  std::vector<Lineage::Stretch> stretches;
};

// A data folder stands for its latest attempt, with those that it goes on from.
absl::StatusOr<Compared> SelectRun(Selection selection, const std::string& name) {
  std::error_code ignored;
  if (std::filesystem::is_directory(name, ignored)) {
    selection = {.data = {name}, .owner = selection.owner, .job = selection.job};
  } else {
    selection.attempt = name;
  }
  absl::StatusOr<Selected> selected = Select(selection);
  if (!selected.ok()) {
    if (selection.attempt.empty()) return selected.status();
    return absl::NotFoundError(
        absl::StrCat(name, " is not a folder, and ", selected.status().message()));
  }
  const absl::StatusOr<History*> latest = selected->Latest();
  if (!latest.ok()) return absl::NotFoundError(absl::StrCat(name, ": ", latest.status().message()));
  History* const last = selected->LatestWithSteps();
  History& shown = last == nullptr ? **latest : *last;
  const Descent end{
      shown.row().job, shown.row().name, {static_cast<int64_t>(shown.row().next_sequence)}};
  std::vector<Lineage::Stretch> stretches = selected->stores->lineage().StretchesUpTo(end);
  if (!selection.attempt.empty()) stretches.resize(1);
  return Compared{*std::move(selected), std::move(stretches)};
}

std::string CauseInWords(const Difference& difference) {
  switch (difference.cause) {
    case Difference::Cause::kRandom:
      return "the RNG state differed when this step began; a checkpoint must hold each rank's";
    case Difference::Cause::kOptimizerState:
      return "the first step after a resume was equal, and the second is not. Most often the "
             "optimizer's state was lost; other clipping or other data would look the same";
    case Difference::Cause::kLearningRate:
      return "the learning rate differed before this step; after a resume, check that the "
             "scheduler's state is loaded";
    default:
      return "";
  }
}

std::string InWords(const Comparison& result) {
  std::string coarse;
  if (result.coarse_steps > 0) {
    absl::StrAppend(&coarse, "  note     ", Counted(result.coarse_steps, "step"),
                    " had only the loss and the norm to compare\n");
  }
  if (result.deleted_steps > 0) {
    absl::StrAppend(&coarse, "  note     ", Counted(result.deleted_steps, "earlier step"),
                    " had been deleted to make room; the runs may have parted in those\n");
  }
  if (!result.difference) {
    return absl::StrCat("equal in the ", Counted(result.equal_steps, "step"),
                        " that both runs have, from ", result.first_step, " to ", result.last_step,
                        "\n", coarse);
  }
  const Difference& found = *result.difference;
  const std::string kind(NameOf(found.kind));
  const std::string cause = CauseInWords(found);
  return absl::StrCat(
      "the runs differ from step ", found.step, ", after ",
      Counted(result.equal_steps, "equal step"), "\n  first    ",
      !found.rank ? absl::StrCat("the job's ", found.kind == Kind::kLoss ? "loss" : "gradient norm",
                                 "; no stored rank shows where")
      : found.tensor.empty()
          ? absl::StrCat("rank ", *found.rank, ", ", kind,
                         "; this step's tensors are no longer stored, so to name the tensor, run "
                         "both jobs again to just past this step")
          : absl::StrCat("rank ", *found.rank, ", ", kind, " ", Quoted(found.tensor)),
      "\n", cause.empty() ? "" : "  cause    " + cause + "\n", coarse);
}

std::string InJson(const Comparison& result) {
  using Json = nlohmann::ordered_json;
  Json json = {{"equal", !result.difference}, {"equal_steps", result.equal_steps}};
  json["deleted_steps"] = result.deleted_steps;
  for (const char* key : {"step", "rank", "kind", "tensor", "cause"}) json[key] = nullptr;
  if (const std::optional<Difference>& found = result.difference) {
    json["step"] = found->step;
    json["kind"] = NameOf(found->kind);
    if (found->rank) json["rank"] = *found->rank;
    if (!found->tensor.empty()) json["tensor"] = found->tensor;
    if (found->cause != Difference::Cause::kUnknown) {
      json["cause"] = Difference::kCauseNames[static_cast<int>(found->cause)];
    }
  }
  return json.dump(2, ' ', false, Json::error_handler_t::replace) + "\n";
}

}  // namespace

absl::StatusOr<bool> Diff(const Selection& selection, const std::string& a, const std::string& b,
                          bool json) {
  const absl::StatusOr<Compared> first = SelectRun(selection, a);
  if (!first.ok()) return first.status();
  const absl::StatusOr<Compared> second = SelectRun(selection, b);
  if (!second.ok()) return second.status();
  const uint32_t ranks[] = {first->stretches.front().attempt->row().world_size,
                            second->stretches.front().attempt->row().world_size};
  if (ranks[0] != ranks[1]) {
    return absl::FailedPreconditionError(absl::StrCat("one run has ", Counted(ranks[0], "rank"),
                                                      " and the other ", ranks[1],
                                                      ", so their tensors do not compare"));
  }
  const Comparison result = Compare(first->stretches, second->stretches);
  GW_RETURN_IF_ERROR(first->selected.stores->status());
  GW_RETURN_IF_ERROR(second->selected.stores->status());
  if (!result.difference && result.equal_steps == 0) {
    return absl::FailedPreconditionError(
        result.deleted_steps > 0
            ? "the runs have no step in common, since older steps were deleted to make room"
            : "the runs have no step number in common; a loop that resumes must pass step= to the "
              "Watch");
  }
  Terminal(stdout).Print(json ? InJson(result) : InWords(result));
  return !result.difference;
}

}  // namespace gradwatch::daemon

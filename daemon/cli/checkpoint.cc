#include "daemon/cli/checkpoint.h"

#include <unistd.h>

#include <algorithm>
#include <set>

#include "absl/strings/ascii.h"
#include "absl/strings/str_cat.h"
#include "base/log.h"
#include "daemon/cli/selection.h"
#include "daemon/cli/terminal.h"
#include "daemon/incidents/wording.h"

namespace gradwatch::daemon {
namespace {

using Outcome = WhereToResume::Outcome;

WhereToResume CannotTell(std::string why) {
  if (why.ends_with('.')) why.pop_back();
  return {Outcome::kUnknown, "cannot tell which checkpoint is safe: " + why};
}

bool HasSaved(History* attempt) { return !attempt->saves().empty() || attempt->lost_saves(); }

// Leaves the attempts of the job that `run` is about to start. False if that cannot be told.
bool Narrow(std::vector<History*>& attempts, const JobHint& hint) {
  if (!hint.is_name && hint.owns_folder) return true;
  std::set<std::string> jobs;
  for (History* const each : attempts) {
    if (each->row().job == hint.launch || (each->start() && each->start()->launch == hint.launch)) {
      jobs.insert(each->row().job);
    }
  }
  // The same job may have been started with other arguments.
  if (jobs.empty() && !hint.is_name && std::ranges::any_of(attempts, HasSaved)) return false;
  std::erase_if(attempts, [&](History* each) { return !jobs.contains(each->row().job); });
  return true;
}

// Leaves this user's attempts. If the job that is meant has only another's, returns that name.
std::string KeepOwn(std::vector<History*>& attempts, const JobHint* hint) {
  std::vector<History*> meant = attempts;
  if (hint != nullptr && !Narrow(meant, *hint)) meant.clear();
  const auto is_foreign = [own = OwnerName()](History* each) {
    return !each->row().MayBelongTo(own);
  };
  std::erase_if(attempts, is_foreign);
  return !meant.empty() && std::ranges::all_of(meant, is_foreign) ? meant.back()->row().owner : "";
}

// A job that the latest attempt has nothing to do with, and that could as well be meant.
const History* FindOtherJob(const Selected& selected, History& latest) {
  std::set<std::string_view> jobs = {latest.row().job};
  std::set<const History*> line;
  for (History* each = &latest; each != nullptr && line.insert(each).second;
       each = selected.stores->lineage().ParentOf(*each)) {
    jobs.insert(each->row().job);
  }
  const auto other = std::ranges::find_if(selected.attempts, [&](History* each) {
    return !jobs.contains(each->row().job) &&
           (HasSaved(each) || each->row().updated > latest.row().started);
  });
  return other == selected.attempts.end() ? nullptr : *other;
}

// Why the attempt may have saved checkpoints that its record lacks, and that nothing else tells of.
std::string WhyIncomplete(History& attempt) {
  if (attempt.lost_saves() ||
      (attempt.row().writer == Writer::kStopped && !attempt.row().ended())) {
    return "the store could not be written while the job ran; if its daemon is still there, ask "
           "the daemon with --from";
  }
  for (const Incident& each : attempt.MergedIncidents()) {
    if (each.rule == "unwatched" && each.evidence.starts_with("collection has stopped") &&
        each.origin.ranks.size() == attempt.row().local_ranks) {
      return absl::StrCat("the job went on unwatched after step ", each.first.step - 1);
    }
  }
  return "";
}

// What keeps the attempt's newest checkpoints from being named, where no incident tells of it.
std::string WhySuspect(History& attempt) {
  const int64_t suspect =
      attempt.start() ? attempt.start()->suspect.value_or(INT64_MAX) : INT64_MAX;
  const std::optional<SafeStep> safe = attempt.Safe();
  if (attempt.saves().empty() || attempt.saves().back().sequence <= suspect ||
      (safe && safe->sequence <= suspect)) {
    return "";
  }
  return "Its later checkpoints are passed over: the loss was rising when the job was last heard. ";
}

// For an attempt whose end was not heard. The steps that nobody saw may have shown harm.
std::string WhyEarlyToTell(History& attempt, const NamedCheckpoint& checkpoint) {
  for (const auto& save : attempt.saves()) {
    if (save.path != checkpoint.path || save.step != checkpoint.step) continue;
    const int64_t after = std::max<int64_t>(attempt.row().steps - 1 - *save.sequence, 0);
    if (after >= kStepsToShow) break;
    return absl::StrCat(" The record ends ", Counted(after, "step"),
                        " after this checkpoint, too soon to show a slow divergence. ");
  }
  return " ";
}

WhereToResume AnswerFor(const Selected& selected, bool attached) {
  History* latest = selected.LatestWithSteps();
  // A job that died with its daemon may have left only its checkpoints' paths.
  for (auto each = selected.attempts.rbegin(); each != selected.attempts.rend() && *each != latest;
       ++each) {
    if (HasSaved(*each)) {
      return CannotTell(absl::StrCat("attempt ", (*each)->row().name,
                                     " has saved, but none of its steps was heard"));
    }
  }
  if (latest == nullptr)
    return {Outcome::kNothingSaved, "no step has been reported, and nothing saved"};
  const std::string& job = latest->row().job;
  if (const History* const other = FindOtherJob(selected, *latest)) {
    return CannotTell(absl::StrCat("the data has several jobs, such as ", job, " and ",
                                   other->row().job, "; choose one with --job or GRADWATCH_JOB"));
  }
  const Choice choice = selected.stores->lineage().Choose(*latest);
  const std::string unheard = WhyUnheard(latest->row(), latest->MergedIncidents());
  const std::string suspect = WhySuspect(*latest);
  std::string doubt = WhyIncomplete(*latest);
  if (doubt.empty()) doubt = choice.doubt;
  if (!doubt.empty() && choice.checkpoint) {
    absl::StrAppend(&doubt, "; the newest that is known to be safe is ",
                    Printable(choice.checkpoint->path));
  }
  if (!doubt.empty()) return CannotTell(doubt);
  if (choice.checkpoint) {
    const char* const unchecked = choice.checkpoint->checked
                                      ? ""
                                      : "This checkpoint was not checked: it has no seal, or "
                                        "cannot be looked at from here. ";
    return {Outcome::kFound,
            absl::StrCat(unchecked, suspect, unheard,
                         unheard.empty() ? "" : WhyEarlyToTell(*latest, *choice.checkpoint),
                         latest->WhichPart()),
            choice.checkpoint->path};
  }
  if (latest->row().unheard() && !unheard.empty()) {
    return CannotTell("none is known to be safe, and the record is not whole. " + unheard);
  }
  if (!choice.passed_over.empty()) {
    return {Outcome::kNoneSafe,
            absl::StrCat("no safe checkpoint of ", job, " is still there: ", choice.passed_over,
                         ". ", suspect, latest->WhichPart())};
  }
  if (std::ranges::none_of(selected.attempts, HasSaved) &&
      selected.stores->lineage().ParentOf(*latest) == nullptr) {
    // A trainer's adapter numbers the steps.
    if (attached && latest->start() && !latest->start()->numbered) {
      return CannotTell(
          "--attach has seen no save of the weights, but the script may save in a way that it does "
          "not see; if it has saved nothing, start it without --resume");
    }
    if (!latest->HearsFirstRank()) {
      return CannotTell(
          "rank 0 alone may have declared checkpoints, and its node's record is not here, or not "
          "whole");
    }
    return {Outcome::kNothingSaved,
            absl::StrCat(job, " has declared no checkpoint. ", latest->WhichPart())};
  }
  return {Outcome::kNoneSafe,
          absl::StrCat("attempt ", latest->row().name, " of ", job,
                       " has no checkpoint that is safe, and descends from no safe checkpoint. ",
                       suspect, latest->WhichPart())};
}

}  // namespace

WhereToResume FindWhereToResume(const Selection& selection, const JobHint* hint) {
  absl::StatusOr<Selected> selected =
      hint == nullptr ? Select(selection) : Select(selection, hint->is_name ? hint->launch : "");
  // At a job's first start, neither the node nor the archive has anything.
  const bool may_lack = hint != nullptr || (selection.from.empty() && selection.data.size() <= 1);
  if (!selected.ok()) {
    const std::string why(selected.status().message());
    return absl::IsNotFound(selected.status()) && may_lack
               ? WhereToResume{Outcome::kNothingSaved, why}
               : CannotTell(why);
  }
  if (const std::string other = selection.owner.empty() ? KeepOwn(selected->attempts, hint) : "";
      !other.empty()) {
    return CannotTell(absl::StrCat("the data is ", other, "'s, and not ", OwnerName(),
                                   "'s; to use it, set GRADWATCH_OWNER to ", ShellWord(other)));
  }
  WhereToResume answer =
      hint == nullptr || Narrow(selected->attempts, *hint)
          ? AnswerFor(*selected, hint != nullptr && hint->attached)
          : CannotTell("the data is shared by several jobs; name this one with GRADWATCH_JOB");
  absl::StripTrailingAsciiWhitespace(&answer.words);
  for (const auto& [why, dispensable] : selected->stores->Gaps()) {
    if (hint != nullptr && absl::IsNotFound(why)) continue;
    if (!dispensable) return CannotTell(std::string(why.message()));
    absl::StrAppend(&answer.words, answer.words.empty() ? "" : " ",
                    "This is partial: ", why.message(), ".");
  }
  return answer;
}

int PrintCheckpoint(const Selection& selection) {
  const WhereToResume answer = FindWhereToResume(selection);
  if (!answer.words.empty()) Log(answer.words);
  if (answer.outcome == Outcome::kFound) {
    // A script needs the very bytes.
    Terminal(stdout).Print((isatty(STDOUT_FILENO) != 0 ? Printable(answer.path) : answer.path) +
                           "\n");
  }
  return answer.status();
}

}  // namespace gradwatch::daemon

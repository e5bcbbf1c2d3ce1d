#include "daemon/replay/account.h"

#include "absl/strings/str_cat.h"
#include "daemon/incidents/wording.h"

namespace gradwatch::daemon {
namespace {

std::string DescribeColumns(const LogAccount& account) {
  std::string text = absl::StrCat("read ", Counted(account.rows, "row"), " of ", account.format);
  for (size_t role = 0; role < kEpochRole; ++role) {
    const std::string name(kRoleNames[role]);
    if (!account.columns[role].empty()) {
      absl::StrAppend(&text, "; ", name, " from '", account.columns[role], "'");
      if (role == kLossRole && !account.later_loss.empty()) {
        absl::StrAppend(&text, ", then '", account.later_loss, "'");
      }
      if (role != kStepRole && !account.has_values[role]) text += ", which is empty";
    } else if (role <= kNormRole) {
      absl::StrAppend(&text, "; no ", name, role == kStepRole ? ", so rows are counted (" : " (",
                      std::string(kRoleFlags[role]), " names one)");
    }
  }
  return text;
}

}  // namespace

std::vector<std::string> Describe(const LogAccount& account) {
  std::vector<std::string> lines = {DescribeColumns(account)};
  const auto say = [&](bool applies, const auto&... pieces) {
    if (applies) lines.push_back(absl::StrCat(pieces...));
  };
  const auto left_out = [&](uint64_t count, const std::string& why) {
    say(count > 0, "left out ", Counted(count, "line"), why);
  };
  say(!account.rounded_step.empty(), "steps such as '", account.rounded_step,
      "' are rounded, so they are worked out from the spacing of the rows");
  say(account.of_other_ranks > 0,
      "several ranks log each step, whose loss is the first rank's, or one that is not finite");
  say(account.by_epoch, "steps start again in each epoch, so they are numbered through the run");
  say(account.steps_back > 0, "the step goes back ", Counted(account.steps_back, "time"),
      ", and each time is taken for a restart");
  for (const size_t role : {kLossRole, kNormRole}) {
    say(account.stops_at[role].has_value(), "the log goes on with no ",
        std::string(kRoleNames[role]), " after step ", account.stops_at[role].value_or(0));
  }
  say(account.not_available > 0, Counted(account.not_available, "cell"),
      " such as NA or null taken as empty, not as NaN");
  say(account.blank_end > 0, "the empty cells of the last ", Counted(account.blank_end, "row"),
      " are taken as NaN, since pandas writes NaN that way");
  left_out(account.stepless, " with a loss or a norm, but no step");
  left_out(account.valueless, " with no loss or gradient norm");
  left_out(account.evaluations, " of evaluation");
  left_out(account.repeats, " with another loss for the same step (--step none reads every line)");
  // One such line is a run's closing summary.
  left_out(account.misnamed > 1 ? account.misnamed : 0,
           " with a loss under another name, such as '" + account.other_name + "'");
  say(account.cut_off, "the end of the file is cut off, and left out");
  return lines;
}

std::string WhyNoVerdict(const LogAccount& account) {
  const uint64_t unread = account.stepless + account.repeats + account.misnamed_rows;
  if (unread > account.rows + account.of_other_ranks) {
    return absl::StrCat(unread, " of the ", unread + account.rows + account.of_other_ranks,
                        " lines that look like training rows were left out; ",
                        2 * account.misnamed_rows > unread ? "--loss chooses another loss"
                                                           : "--step none reads them");
  }
  return account.ends_unread_in_nan ? "the last loss is not finite, and was left out since it has "
                                      "no step; --step none reads it"
                                    : "";
}

}  // namespace gradwatch::daemon

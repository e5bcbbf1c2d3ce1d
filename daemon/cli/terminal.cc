#include "daemon/cli/terminal.h"

#include <unistd.h>

#include <algorithm>
#include <cstdlib>
#include <vector>

#include "absl/strings/ascii.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"
#include "base/text.h"
#include "daemon/incidents/verdict.h"
#include "daemon/incidents/wording.h"

namespace gradwatch::daemon {
namespace {

constexpr char kBold[] = "1";
constexpr char kDim[] = "2";
constexpr const char* kSeverityColours[] = {"1;36", "1;33", "1;31"};

}  // namespace

Terminal::Terminal(std::FILE* file, std::optional<Home> home)
    : file_(file),
      colour_(isatty(fileno(file)) != 0 && Variable("NO_COLOR").empty()),
      home_(std::move(home)) {}

std::string Terminal::Styled(const char* code, const std::string& text) const {
  return colour_ ? absl::StrCat("\033[", code, "m", text, "\033[0m") : text;
}

void Terminal::Print(const std::string& text) const {
  std::fwrite(text.data(), 1, text.size(), file_);
  std::fflush(file_);
}

void Terminal::PrintIncident(const Incident& incident) const {
  const auto line = [&](const std::string& label, const std::string& text) {
    return absl::StrCat("  ", Styled(kDim, absl::StrFormat("%-8s", label)), " ", text, "\n");
  };
  std::string text = absl::StrCat(
      Styled(kSeverityColours[static_cast<int>(incident.severity)],
             absl::AsciiStrToUpper(std::string(NameOf(incident.severity)))),
      " ", Styled(kBold, Headline(incident)),
      incident.open                     ? ""
      : !incident.healed                ? ", until the job was restarted"
      : incident.last == incident.first ? ", now over"
                                        : absl::StrCat(", until step ", incident.last.step),
      "\n");
  std::vector<Remark> story = LinesOf(incident);
  if (home_) story.back().text += "; details: " + home_->Command(incident, /*is_short=*/true);
  for (const auto& [label, words] : story) text += line(label, words);
  Print(text);
}

void Terminal::PrintTable(const Table& table) const {
  std::vector<size_t> widths(table.columns.size());
  const auto measure = [&](const std::vector<std::string>& cells) {
    for (size_t i = 0; i < cells.size(); ++i) widths[i] = std::max(widths[i], cells[i].size());
  };
  measure(table.columns);
  for (const Table::Row& row : table.rows) measure(row.cells);
  const auto line = [&](const std::vector<std::string>& cells) {
    std::string text;
    for (size_t i = 0; i < cells.size(); ++i) {
      const std::string padding(widths[i] - cells[i].size(), ' ');
      absl::StrAppend(&text, "  ",
                      i < table.text_columns ? cells[i] + padding : padding + cells[i]);
    }
    return std::string(absl::StripTrailingAsciiWhitespace(text));
  };
  std::string text =
      absl::StrCat(Styled(kBold, table.title), "\n", Styled(kDim, line(table.columns)), "\n");
  for (const Table::Row& row : table.rows) {
    const std::string cells = line(row.cells);
    absl::StrAppend(&text, row.marked ? Styled(kSeverityColours[2], ">" + cells.substr(1)) : cells,
                    "\n");
  }
  Print(text);
}

void Terminal::PrintVerdict(const AttemptRow& attempt, std::span<const Incident> incidents,
                            const std::string& part) const {
  std::vector<std::string> counts;
  for (const Severity severity : {Severity::kCritical, Severity::kWarning, Severity::kInfo}) {
    const auto count = std::count_if(incidents.begin(), incidents.end(),
                                     [&](const Incident& i) { return i.severity == severity; });
    if (count > 0) counts.push_back(absl::StrCat(count, " ", std::string(NameOf(severity))));
  }
  const Verdict verdict = VerdictOf(attempt, incidents);
  Print(absl::StrCat(attempt.job, ": ", Styled(kBold, std::string(NameOf(verdict))), " (",
                     attempt.world_size == 0 ? Counted(attempt.steps, "row")
                                             : Counted(attempt.steps, "step") + " on " +
                                                   Counted(attempt.world_size, "rank"),
                     "; ", counts.empty() ? "no incidents" : absl::StrJoin(counts, ", "),
                     "; attempt ", attempt.name, ")\n"));
  if (const std::string why = WhyUnheard(attempt, incidents); !why.empty()) Print(why + "\n");
  if (!part.empty()) Print(part + "\n");
  for (const std::string& signal : attempt.unseen)
    Print(Styled(kDim, "  not seen") + " " + signal + "\n");
}

}  // namespace gradwatch::daemon

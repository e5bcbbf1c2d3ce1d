#include "daemon/cli/selection.h"

#include <algorithm>
#include <numeric>
#include <utility>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"

namespace gradwatch::daemon {
namespace {

size_t EditDistance(const std::string& a, const std::string& b) {
  std::vector<size_t> row(b.size() + 1);
  std::iota(row.begin(), row.end(), 0);
  for (const char c : a) {
    size_t diagonal = row[0]++;
    for (size_t j = 1; j <= b.size(); ++j) {
      const size_t best = std::min({row[j] + 1, row[j - 1] + 1, diagonal + (c == b[j - 1] ? 0 : 1)});
      diagonal = std::exchange(row[j], best);
    }
  }
  return row.back();
}

}  // namespace

absl::Status NoSuch(const std::string& what, const std::string& name,
                    const std::set<std::string>& known) {
  constexpr size_t kListed = 3;
  std::vector<std::pair<size_t, std::string>> ranked;
  ranked.reserve(known.size());
  for (const std::string& other : known) {
    ranked.emplace_back(EditDistance(name.substr(0, kMaxNameBytes), other), other);
  }
  std::sort(ranked.begin(), ranked.end());
  ranked.resize(std::min(ranked.size(), kListed));
  const std::string near =
      absl::StrJoin(ranked, ", ", [](std::string* out, const auto& entry) { *out += entry.second; });
  return absl::NotFoundError(
      absl::StrCat("no ", what, " matches '", name, "'", near.empty() ? "" : "; near names: ", near));
}

absl::StatusOr<Selected> Select(const Selection& selection) {
  auto archive =
      Archive::Open(selection.data.empty() ? std::vector{DefaultDataFolder()} : selection.data);
  if (!archive.ok()) return archive.status();
  Selected selected{.archive = *std::move(archive)};
  std::set<std::string> jobs;
  std::set<std::string> attempts;
  for (const auto& history : selected.archive->attempts()) {
    const AttemptRow& row = history->row();
    jobs.insert(row.job);
    if (!selection.job.empty() && row.job != selection.job) continue;
    attempts.insert(row.name);
    if (selection.attempt.empty() || row.name == selection.attempt) {
      selected.attempts.push_back(history.get());
    }
  }
  if (!selection.job.empty() && attempts.empty()) return NoSuch("job", selection.job, jobs);
  if (!selection.attempt.empty() && selected.attempts.empty()) {
    return NoSuch("attempt", selection.attempt, attempts);
  }
  return selected;
}

}  // namespace gradwatch::daemon

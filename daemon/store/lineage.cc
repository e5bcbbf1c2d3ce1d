#include "daemon/store/lineage.h"

#include <algorithm>
#include <set>

#include "absl/strings/str_cat.h"

namespace gradwatch::daemon {

const std::optional<Descent>& Lineage::DescentOf(History& attempt) {
  const auto [known, is_new] = descents_.try_emplace(&attempt);
  const std::optional<Start>& start = attempt.start();
  if (!is_new || !start) return known->second;
  known->second = start->descent;
  // Its daemon has traced it, unless there are stores that the daemon may not have had.
  const bool traced = stores_ == 1 && attempt.parts_.front().start.has_value();
  if (traced || (start->descent && start->descent->proven)) return known->second;
  const std::vector<Snapshot> first = attempt.SnapshotsAt(-1);
  if (auto found = Trace(attempt.row(), *start, first.empty() ? Snapshot() : first.front())) {
    known->second = std::move(found);
  }
  return known->second;
}

History* Lineage::Find(const Descent& descent) const {
  const auto found = names_.find({descent.job, descent.attempt});
  return found == names_.end() ? nullptr : found->second;
}

History* Lineage::ParentOf(History& attempt) {
  const std::optional<Descent>& descent = DescentOf(attempt);
  return descent ? Find(*descent) : nullptr;
}

Past Lineage::PastAfter(const Descent& descent) {
  History* const parent = Find(descent);
  if (parent == nullptr) return Past().Extend(descent.attempt, {}, descent.at);
  return PastOf(*parent).Extend(descent.attempt, parent->MergedIncidents(), descent.at);
}

Past Lineage::PastOf(History& attempt) {
  // From the oldest on, since a line may be too long to recurse along.
  std::vector<History*> unknown;
  for (History* each = &attempt; each != nullptr && pasts_.try_emplace(each).second;
       each = ParentOf(*each)) {
    unknown.push_back(each);
  }
  for (auto each = unknown.rbegin(); each != unknown.rend(); ++each) {
    if (const std::optional<Descent>& descent = DescentOf(**each))
      pasts_[*each] = PastAfter(*descent);
  }
  return pasts_[&attempt];
}

const History* Lineage::LastToDeclare(const std::string& path, const History& since) {
  for (; scanned_ < attempts_.size() - since.place_; ++scanned_) {
    History& later = *attempts_[attempts_.size() - 1 - scanned_];
    for (const Save& save : later.saves()) declarers_.try_emplace(save.path, &later);
  }
  return declarers_.at(path);
}

std::shared_ptr<const Link> Lineage::LinkOf(History& attempt) {
  std::shared_ptr<const Link>& known = links_[&attempt];
  if (known) return known;
  const AttemptRow& row = attempt.row();
  const std::optional<StepRow> last = attempt.LastStep();
  const std::optional<Descent>& descent = DescentOf(attempt);
  Link link{.saves = attempt.saves(),
            .incidents = attempt.MergedIncidents(),
            .past = PastOf(attempt),
            .last = std::max(last ? last->sequence : -1, static_cast<int64_t>(row.steps) - 1),
            .world_size = row.world_size,
            .ended_cleanly = row.end == End::kClean,
            .suspect = attempt.start() ? attempt.start()->suspect : std::nullopt,
            .resumed_after = descent ? descent->at.sequence : -1,
            .saved_elsewhere = attempt.SavedElsewhere()};
  for (Save& save : link.saves) save.replaced = LastToDeclare(save.path, attempt) != &attempt;
  return known = std::make_shared<const Link>(std::move(link));
}

Line Lineage::LineAfter(const Descent& first) {
  constexpr size_t kMaxSaves = 4 * kMaxCheckpoints;
  Line line;
  size_t saves = 0;
  for (const Descent* descent = &first; line.links.size() < attempts_.size();) {
    History* const parent = Find(*descent);
    const std::string point =
        absl::StrCat("step ", descent->at.step, " of attempt ", descent->attempt);
    if (parent == nullptr) {
      line.unknown = "it was resumed from " + point + ", whose store is not here";
    } else if (!descent->proven) {
      line.unknown = "only its name and step numbers say that it was resumed from " + point;
    } else if (saves > kMaxSaves) {
      line.unknown = absl::StrCat("only the last ", saves, " checkpoints were looked for");
    }
    if (parent == nullptr || !line.unknown.empty()) break;
    saves += line.links.emplace_back(LinkOf(*parent))->saves.size();
    const std::optional<Descent>& next = DescentOf(*parent);
    if (!next) break;
    descent = &*next;
  }
  return line;
}

Line Lineage::LineOf(History& attempt) {
  const std::optional<Descent>& descent = DescentOf(attempt);
  Line line = descent ? LineAfter(*descent) : Line();
  line.links.insert(line.links.begin(), LinkOf(attempt));
  const std::optional<Start>& start = attempt.start();
  if (!descent && start && !start->loaded.empty()) {
    line.unknown =
        "it was resumed from " + Printable(start->loaded) + ", which no attempt here saved";
  }
  return line;
}

Choice Lineage::Choose(History& attempt, int64_t limit) {
  // Most incidents ask, and most are answered by the attempt's own checkpoints.
  const Choice own = ChooseCheckpoint({{LinkOf(attempt)}}, inspect_, limit);
  return own.checkpoint ? own : ChooseCheckpoint(LineOf(attempt), inspect_, limit);
}

std::vector<Lineage::Stretch> Lineage::StretchesUpTo(const Descent& first) {
  std::vector<Stretch> stretches;
  int64_t shift = 0;
  for (const Descent* descent = &first; stretches.size() < attempts_.size();) {
    History* const parent = Find(*descent);
    if (parent == nullptr) break;
    shift -= descent->at.sequence + 1;
    stretches.push_back({parent, descent->at.sequence, shift});
    const std::optional<Descent>& next = DescentOf(*parent);
    if (!next || !next->goes_on) break;
    descent = &*next;
  }
  return stretches;
}

}  // namespace gradwatch::daemon

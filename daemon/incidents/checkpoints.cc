#include "daemon/incidents/checkpoints.h"

#include <algorithm>
#include <map>
#include <set>
#include <string_view>
#include <utility>

#include "absl/strings/str_cat.h"

namespace gradwatch::daemon {
namespace {

constexpr int64_t kFar = int64_t{1} << 61;  // Beyond any sequence, and safe to add to.

// A checkpoint that no harm is known to have touched.
struct Candidate {
  const Save& save;
  int64_t sequence;   // As the line's first link counts.
  bool saved_over;    // Its path has been declared again.
  const char* doubt;  // Null if it is known to be safe.
};

// A warning that one attempt left open may have healed in the next. `healed` gathers their ids.
std::vector<Incident> IncidentsOf(const Link& link, std::set<std::string>& healed) {
  std::vector<Incident> all = link.past.With(link.incidents);
  for (Incident& each : all) {
    each.healed |= std::ranges::any_of(healed, [&](auto& id) { return each.HasId(id); });
    if (each.healed && !each.continues.empty()) healed.insert(each.continues);
  }
  return all;
}

// The run has recovered since, perhaps by loading other weights, but this file has not.
bool WasSavedInHarm(int64_t sequence, std::span<const Incident> incidents) {
  return std::ranges::any_of(incidents, [&](const Incident& each) {
    return each.harmful && each.severity == Severity::kCritical &&
           sequence > (each.before ? each.before->sequence : -1) && sequence <= each.last.sequence;
  });
}

// The attempt was resumed from shortly before a harm, which has not come back so far.
bool IsOnlyFeared(const Incident& incident) {
  return !incident.continues.empty() && !incident.same_episode &&
         incident.severity == Severity::kWarning;
}

int64_t SafeSequenceOf(std::span<const Incident> incidents, Doubts doubts) {
  return SafePointOf(incidents, doubts).value_or(Point{kFar}).sequence;
}

// Ranks write their own files, and one may have died in the middle.
bool AllRanksLeft(const Link& link, const Save& save) {
  const uint32_t usual = &save == link.saves.data() ? link.world_size : (&save - 1)->declarers;
  return *save.sequence < link.last || link.ended_cleanly || save.declarers >= usual;
}

// The last step before a rise of the loss that is not yet sure to be harm. An heir takes over its
// ancestors' suspicion, until it has taken enough steps to have its own.
int64_t LastUnsuspected(const Line& line) {
  const Link* heir = line.links.front().get();
  int64_t last = heir->suspect.value_or(kFar);
  int64_t shift = 0;
  for (const std::shared_ptr<const Link>& link : std::span(line.links).subspan(1)) {
    if (line.links.front()->last + 1 - shift >= kStepsToShow) break;
    shift -= heir->resumed_after + 1;
    if (link->suspect.value_or(kFar) < heir->resumed_after) {
      last = std::min(last, *link->suspect + shift);
    }
    heir = link.get();
  }
  return last;
}

// Newest first, for as long as `visit` returns true.
void ForEachCandidate(const Line& line, int64_t limit,
                      const std::function<bool(const Candidate&)>& visit) {
  std::map<std::string_view, const Save*> latest;
  std::set<std::string> healed;
  int64_t safe = std::min(limit, LastUnsuspected(line));
  int64_t sure = kFar;
  const char* unsure =
      "steps before it were missed, and the loss has not been shown to be level since";
  int64_t shift = 0;
  const char* outdone = nullptr;
  for (const std::shared_ptr<const Link>& link : line.links) {
    std::vector<Incident> incidents = IncidentsOf(*link, healed);
    sure = std::min(sure, SafeSequenceOf(incidents, Doubts::kCount));
    if (std::erase_if(incidents, [](auto& each) { return IsOnlyFeared(each) && each.stands(); }) >
        0) {
      unsure =
          "its attempt was resumed from just before a harm, and has not yet got past the step of "
          "that harm";
    }
    safe = std::min(safe, SafeSequenceOf(incidents, Doubts::kAside));
    for (auto save = link->saves.rbegin(); save != link->saves.rend(); ++save) {
      const int64_t at = *save->sequence;
      const auto [last, is_last] = latest.try_emplace(save->path, &*save);
      const bool saved_over = !is_last || save->replaced;
      // Samples cannot tell it from what was saved over it.
      const bool alike = !is_last && last->second->state == Checkpoint::State::kSealed &&
                         last->second->seal == save->seal;
      if (alike || save->withdrawn || at > safe || save->nonfinite || WasSavedInHarm(at, incidents))
        continue;
      const char* const doubt = at > link->last ? "the steps before it were never heard"
                                : at > sure     ? unsure
                                : AllRanksLeft(*link, *save)
                                    ? outdone
                                    : "not all ranks are known to have finished saving it";
      if (!visit({*save, at + shift, saved_over, doubt})) return;
    }
    if (link->saves.empty() && link->saved_elsewhere && *link->saved_elsewhere <= safe) {
      outdone = "a newer one may have been declared on a node whose record is not here";
    }
    // What was saved after the point that it resumed from belongs to a branch that was given up.
    const int64_t steps = link->resumed_after + 1;
    safe = std::min(safe + steps, link->resumed_after);
    sure += steps;
    shift -= steps;
  }
}

std::string Described(const Save& save) {
  return absl::StrCat(Printable(save.path), " (step ", save.step, ")");
}

}  // namespace

Save& Link::Add(const Checkpoint& checkpoint) {
  const auto place = std::ranges::lower_bound(saves, checkpoint.sequence, {}, &Save::sequence);
  for (auto same = place; same != saves.end() && same->sequence == checkpoint.sequence; ++same) {
    if (same->path != checkpoint.path) continue;
    same->Absorb(checkpoint);
    return *same;
  }
  Save& added = *saves.insert(place, {checkpoint});
  added.declarers = 0;
  return added;
}

Choice ChooseCheckpoint(const Line& line, const Inspect& inspect, int64_t limit) {
  Choice choice;
  struct Doubt {
    const Save* save;
    int64_t sequence;
    const char* why;
  };
  std::vector<Doubt> doubts;
  ForEachCandidate(line, limit, [&](const Candidate& each) {
    const Save& save = each.save;
    Condition condition = inspect(save);
    if (each.saved_over &&
        (condition == Condition::kUnchecked || condition == Condition::kNeverSealed)) {
      condition = Condition::kChanged;
    }
    if (condition == Condition::kBeingChecked) {
      choice.pending = true;
    } else if (condition == Condition::kNeverSealed) {
      doubts.push_back({&save, each.sequence, "it was not seen to be complete"});
    } else if (condition > Condition::kUnchecked) {
      if (!choice.passed_over.empty() || each.doubt != nullptr) return true;
      choice.passed_over = Described(save) + (condition == Condition::kMissing ? " has been deleted"
                                              : condition == Condition::kChanged
                                                  ? " has been saved over or cut short"
                                                  : " was not saved to its end");
    } else if (each.doubt != nullptr) {
      doubts.push_back({&save, each.sequence, each.doubt});
    } else {
      choice.checkpoint = {save.path, save.step, condition == Condition::kIntact};
      // A later save to its path never began, and one of the same step is no newer.
      std::erase_if(doubts, [&](const auto& doubt) {
        return doubt.save->path == save.path || doubt.sequence == each.sequence;
      });
    }
    return !choice.checkpoint && !choice.pending;
  });
  if (!doubts.empty()) {
    choice.doubt =
        absl::StrCat(Described(*doubts.front().save), " may be safe, but ", doubts.front().why);
  } else if (!choice.checkpoint) {
    choice.doubt = line.unknown;
  }
  return choice;
}

std::optional<Checkpoint> LatestAt(const Line& line, const std::string& path) {
  std::optional<Checkpoint> found;
  ForEachCandidate(line, kFar, [&](const Candidate& each) {
    if (each.save.path == path && !each.saved_over)
      found.emplace(each.save).sequence = each.sequence;
    return !found;
  });
  return found;
}

Keep WhatToKeep(const Line& line, int64_t horizon) {
  constexpr size_t kMaxBytes = size_t{1} << 20;
  const Link& own = *line.links.front();
  Keep keep{.harmed = SafePointOf(own.past.With(own.incidents), Doubts::kAside).has_value()};
  std::vector<std::pair<int64_t, std::string>> recent;
  size_t bytes = 0;
  ForEachCandidate(line, kFar, [&](const Candidate& each) {
    if (each.saved_over) return true;
    // One that is still being written must not stand in for one that is whole.
    if (each.sequence > horizon || each.save.state == Checkpoint::State::kWriting) {
      recent.emplace_back(each.sequence, each.save.path);
    } else {
      keep.settled.push_back(each.save.path);
    }
    return (bytes += each.save.path.size()) < kMaxBytes;
  });
  std::ranges::stable_sort(recent, {}, [](const auto& each) { return each.first; });
  for (auto& [sequence, path] : recent) keep.recent.push_back(std::move(path));
  return keep;
}

void NameCheckpoint(std::span<Incident> incidents, const CheckpointSource& choose) {
  std::map<int64_t, Choice> chosen;
  for (Incident& incident : incidents) {
    incident.checkpoint.reset();
    incident.awaits_checkpoint = false;
    if (!choose || !incident.may_need_checkpoint()) continue;
    const auto [choice, is_new] = chosen.try_emplace(incident.safe.sequence);
    if (is_new) choice->second = choose(incident.safe.sequence);
    incident.checkpoint = choice->second.checkpoint;
    incident.awaits_checkpoint = choice->second.pending;
  }
}

}  // namespace gradwatch::daemon

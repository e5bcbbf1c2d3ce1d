#include "daemon/incidents/checkpoints.h"

#include <algorithm>
#include <set>
#include <string_view>
#include <utility>

#include "daemon/incidents/safe_step.h"

namespace gradwatch::daemon {

Saves Saves::Of(std::vector<Checkpoint> checkpoints, std::span<const Incident> incidents,
                std::optional<int64_t> first_step) {
  const bool damaged = std::ranges::any_of(incidents, [](const Incident& incident) {
    return incident.harmful && incident.first.sequence == 0 &&
           incident.origin.basis == Basis::kParameter;
  });
  return {std::move(checkpoints), SafeStepOf(incidents, nullptr), first_step, damaged};
}

std::vector<Checkpoint> SafeCheckpoints(std::span<const Saves> attempts,
                                        std::span<const Checkpoint> later) {
  std::set<std::string_view> taken;
  for (const Checkpoint& each : later) taken.insert(each.path);
  std::vector<Checkpoint> safe;
  int64_t limit = INT64_MAX;
  for (size_t i = attempts.size(); i-- > 0;) {
    const Saves& saves = attempts[i];
    const size_t own = safe.size();
    for (auto each = saves.checkpoints.rbegin(); each != saves.checkpoints.rend(); ++each) {
      const bool harmed = saves.safe && saves.safe->step < each->step;
      if (taken.insert(each->path).second && !harmed && each->step <= limit) safe.push_back(*each);
    }
    std::stable_sort(safe.begin() + static_cast<ptrdiff_t>(own), safe.end(),
                     [](const Checkpoint& a, const Checkpoint& b) { return a.step > b.step; });
    // What was saved after the place that it resumed from belongs to a branch that was given up.
    if (saves.first_step)
      limit = std::min(limit, *saves.first_step - (saves.began_damaged ? 2 : 0));
  }
  return safe;
}

void NameCheckpoint(std::span<Incident> incidents, const CheckpointSource& safe) {
  std::vector<Checkpoint> found;
  if (safe && std::ranges::any_of(incidents, &Incident::may_need_checkpoint)) found = safe();
  for (Incident& incident : incidents) {
    incident.checkpoint.reset();
    const auto newest =
        std::ranges::find_if(found, [&](const Checkpoint& each) { return Suits(each, incident); });
    if (incident.may_need_checkpoint() && newest != found.end()) incident.checkpoint = *newest;
  }
}

}  // namespace gradwatch::daemon

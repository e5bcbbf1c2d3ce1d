// The part of an Attempt that writes what has changed to the store.
#include <cstdio>
#include <utility>

#include "daemon/live/attempt.h"

namespace gradwatch::daemon {

std::vector<Attempt::Change> Attempt::Save(Seconds now) {
  std::vector<Change> changed;
  if (std::exchange(saved_lately_, false)) engine_->ReviewCheckpoints();
  for (const size_t position : engine_->Settle()) {
    const Incident& incident = incidents()[position];
    const bool is_new = !changed_at_.contains(position);
    changed.push_back({&incident, is_new});
    changed_incidents_.insert(position);
    // Closing is no news that a scrape could miss, unless it marks the end of a wait.
    if (incident.open || is_new || (incident.healed && FamilyOf(incident.kind) == Family::kHalt)) {
      changed_at_[position] = now;
    }
  }
  revision_ += changed.empty() ? 0 : 1;
  if (row_.id == 0 || !changed_incidents_.empty()) store_.Put(row_);
  for (const size_t position : changed_incidents_) store_.Put(row_.id, incidents()[position]);
  if (start_ && start_changed_) store_.Put(row_.id, *start_);
  if (unseen_changed_) store_.PutUnseen(row_);
  saves_.Save(store_);
  for (const Rank* rank : changed_ranks_) store_.Put(row_.id, *rank);
  for (const Rank* rank : changed_catalogs_) store_.PutCatalog(row_.id, *rank);
  if (row_changed_) {
    thinned_to_ = store_.Thin(row_, thinned_to_, bytes_per_record_ * roster_.ranks().size());
    row_.updated = WallTime();
    store_.Put(row_);
  }
  return changed;
}

void Attempt::OnCommit(bool stored) {
  if (!stored) {
    if (!row_stored_) row_.id = 0;
    thinned_to_ = 0;
  }
  saves_.OnCommit(stored, store_);
  if (!stored) return;
  // A rank says goodbye only when all of its checkpoints have been delivered.
  if (row_changed_ && row_.end == End::kClean) std::remove(unheard_file().c_str());
  row_stored_ = true;
  row_changed_ = false;
  changed_ranks_.clear();
  changed_catalogs_.clear();
  changed_incidents_.clear();
  start_changed_ = unseen_changed_ = false;
}

}  // namespace gradwatch::daemon

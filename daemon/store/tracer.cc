// Finds the point that an attempt was resumed from: by its weights, by the path that it loaded, and
// last by what its name and step numbers claim.
#include <algorithm>
#include <map>
#include <tuple>

#include "daemon/store/lineage.h"

namespace gradwatch::daemon {
namespace {

// A killed job's last steps may never have reached the daemon.
constexpr int64_t kUnheardSteps = 100;
// Where digests cannot be compared, at most this many points are compared tensor by tensor.
constexpr size_t kMaxCompared = 64;

}  // namespace

std::string_view WithoutNumber(std::string_view job) {
  return job.substr(0, job.find_last_not_of("0123456789") + 1);
}

Change ChangeSince(History& parent, int64_t sequence, const Snapshot& first, uint32_t world_size) {
  const auto between = [&](const Snapshot& then) {
    return Change::Between(then, first,
                           then.ranks == parent.row().world_size && first.ranks == world_size);
  };
  Change best;
  const std::vector<Snapshot> readings = parent.SnapshotsAt(sequence);
  for (const Snapshot& then : readings) {
    Change change = between(then);
    change.state = std::max(change.state, best.state);
    if (change.weights > best.weights) best = change;
    best.state = change.state;
  }
  if (!readings.empty()) return best;
  // Any other reading shows that there was state to lose.
  for (const Point point : parent.Points(1)) {
    for (const Snapshot& then : parent.SnapshotsAt(point.sequence)) {
      if (between(then).state == Change::Match::kLost) best.state = Change::Match::kLost;
    }
  }
  return best;
}

class Lineage::Tracer {
 public:
  Tracer(Lineage& lineage, const AttemptRow& row, const Start& start, const Snapshot& first)
      : lineage_(lineage), row_(row), start_(start), first_(first) {
    const auto own = lineage.names_.find({row.job, row.name});
    self_ = own == lineage.names_.end() ? nullptr : own->second;
    std::vector<History*> later;
    for (auto each = lineage.attempts_.rbegin(); each != lineage.attempts_.rend(); ++each) {
      History* const other = each->get();
      if (other == self_ || other->row().steps == 0 || !other->row().MayBelongTo(row.owner))
        continue;
      if (self_ == nullptr || other->place_ < self_->place_) {
        earlier_.push_back(other);
      } else if (!ShareAStore(*other, *self_) && lineage.stores_ > 1) {
        later.push_back(other);
      }
    }
    // Only their nodes' clocks put the `later` attempts after this attempt.
    all_ = earlier_;
    all_.insert(all_.end(), later.rbegin(), later.rend());
  }

  std::optional<Descent> Find(const std::string& offered) {
    std::optional<Place> loaded = ByPath(start_.loaded);
    if (auto found = ByDigest(loaded)) return found;
    const std::optional<Place> claimed = ByNumbers();
    // A save in the background may have been declared some steps after it began.
    if (loaded && claimed && loaded->attempt == claimed->attempt && claimed->at < loaded->at) {
      loaded->at = claimed->at;
    }
    for (const std::optional<Place>& place : {loaded, claimed}) {
      if (place && WeightsAt(*place) == Change::Match::kSame)
        return To(*place, !first_.nonfinite());
    }
    if (const std::optional<Place> place = ByTensors()) return To(*place, true);
    if (loaded && IsStill(*loaded)) return To(*loaded, true);
    if (claimed) return To(*claimed, false);
    const std::optional<Place> ignored = start_.loaded.empty() ? ByPath(offered) : std::nullopt;
    if (ignored && ignored->attempt->start()->names == start_.names &&
        WeightsAt(*ignored) == Change::Match::kDiffers) {
      return To(*ignored, true);
    }
    return std::nullopt;
  }

 private:
  struct Place {
    History* attempt;
    Point at;
    const Save* save = nullptr;
  };

  static bool ShareAStore(const History& a, const History& b) {
    return std::ranges::any_of(a.FirstParts(), [&](const History::Part& part) {
      return std::ranges::count(b.FirstParts(), part.reader, &History::Part::reader) > 0;
    });
  }

  Change::Match WeightsAt(const Place& place) const {
    return ChangeSince(*place.attempt, place.at.sequence, first_, row_.world_size).weights;
  }

  bool NumbersAgree(Point at) const {
    return start_.numbered && (start_.first_step == at.step + 1 || start_.first_step == at.step);
  }

  Descent To(const Place& place, bool proven, bool same_weights = false) const {
    const AttemptRow& parent = place.attempt->row();
    const Change change = ChangeSince(*place.attempt, place.at.sequence, first_, row_.world_size);
    const bool same_training = start_.numbered
                                   ? start_.first_step > 1 || start_.first_step >= place.at.step
                                   : WithoutNumber(parent.job) == WithoutNumber(row_.job) ||
                                         change.state == Change::Match::kSame;
    return {parent.job, parent.name, place.at, proven,
            same_training && (same_weights || change.weights != Change::Match::kDiffers)};
  }

  std::vector<Place> WithDigest() const {
    std::vector<uint64_t> digests = {start_.digest, first_.Digest()};
    if (self_ != nullptr) {
      for (const History::Part& part : self_->FirstParts()) {
        if (part.start) digests.push_back(part.start->digest);
      }
    }
    std::ranges::sort(digests);
    digests.erase(std::unique(digests.begin(), digests.end()), digests.end());
    std::erase(digests, 0);
    std::map<Reader*, std::multimap<int64_t, Point>> matches;
    std::vector<Place> places;
    for (History* const attempt : all_) {
      for (const History::Part& part : attempt->FirstParts()) {
        const auto [in_store, is_new] = matches.try_emplace(part.reader);
        for (const uint64_t digest : is_new ? digests : std::vector<uint64_t>()) {
          for (const auto& [id, at] : part.reader->Matches(digest))
            in_store->second.emplace(id, at);
        }
        const auto [first, end] = in_store->second.equal_range(part.row.id);
        for (auto each = first; each != end; ++each) places.push_back({attempt, each->second});
      }
      for (const uint64_t digest : digests) {
        for (const Point at : attempt->UnheardMatches(digest)) places.push_back({attempt, at});
      }
    }
    return places;
  }

  // Equal weights may have been reached twice, or have stood still. Then the other signs decide.
  std::optional<Descent> ByDigest(const std::optional<Place>& loaded) const {
    const std::vector<Place> places = WithDigest();
    const auto is_loaded = [&](const Place& place) {
      return loaded && loaded->attempt == place.attempt && loaded->at.sequence == place.at.sequence;
    };
    const auto signs = [&](const Place& place) {
      return std::tuple(is_loaded(place), NumbersAgree(place.at),
                        place.attempt->row().job == row_.job);
    };
    const Place* best = nullptr;
    for (const Place& place : places) {
      if (best == nullptr || signs(place) > signs(*best) ||
          (signs(place) == signs(*best) && place.attempt == best->attempt && place.at < best->at)) {
        best = &place;
      }
    }
    if (best == nullptr) return std::nullopt;
    if (!first_.nonfinite() || is_loaded(*best)) return To(*best, true, true);
    // Weights that are all NaN look alike, whoever saved them.
    if (loaded || best->attempt->row().job != row_.job) return std::nullopt;
    const bool alone = std::ranges::all_of(places, [&](const Place& place) {
      return place.attempt == best->attempt || signs(place) < signs(*best);
    });
    return To(*best, alone && (!start_.numbered || NumbersAgree(best->at)), true);
  }

  std::optional<Place> ByPath(const std::string& path) const {
    for (History* const attempt : path.empty() ? std::vector<History*>() : earlier_) {
      for (auto save = attempt->saves().rbegin(); save != attempt->saves().rend(); ++save) {
        if (save->path == path && save->sequence >= 0) {
          return Place{attempt, {*save->sequence, save->step}, &*save};
        }
      }
    }
    return std::nullopt;
  }

  // Whether the file that was loaded is the one that was declared, and not another's.
  bool IsStill(const Place& loaded) const {
    const Condition condition = lineage_.inspect_(*loaded.save);
    if (WeightsAt(loaded) == Change::Match::kDiffers) return condition == Condition::kIntact;
    return condition != Condition::kChanged;
  }

  bool HasSameTensors(History& other) const {
    const uint64_t names = other.start()->names;
    return names == 0 || start_.names == 0 || names == start_.names;
  }

  std::optional<Place> ByNumbers() const {
    if (!start_.numbered || start_.first_step <= 1) return std::nullopt;
    const int64_t step = start_.first_step - 1;
    for (History* const attempt : earlier_) {
      if (attempt->row().job != row_.job || !HasSameTensors(*attempt)) continue;
      const std::vector<Save>& saves = attempt->saves();
      if (const auto save = std::find_if(saves.rbegin(), saves.rend(),
                                         [&](const Save& each) { return each.step == step; });
          save != saves.rend() && save->sequence >= 0) {
        return Place{attempt, {*save->sequence, step}};
      }
      const int64_t sequence = step - attempt->start()->first_step;
      if (sequence < 0) continue;
      const int64_t unheard = attempt->row().end == End::kClean ? 0 : kUnheardSteps;
      const std::optional<StepRow> stored = attempt->StepAt(sequence);
      const std::optional<StepRow> last = attempt->LastStep();
      if (last && last->step == step) return Place{attempt, {last->sequence, step}};
      if (stored ? stored->step == step : last && sequence <= last->sequence + unheard) {
        return Place{attempt, {sequence, step}};
      }
    }
    return std::nullopt;
  }

  // Compares tensor by tensor, since a node's digest covers only its own shards, and a scattered
  // tensor's digest holds only for one layout.
  std::optional<Place> ByTensors() const {
    if (first_.tensors.empty() || first_.nonfinite()) return std::nullopt;
    const auto is_scattered = [](const Snapshot::Tensor& each) {
      return each.Has(Snapshot::Tensor::kScattered) && !each.Has(Snapshot::Tensor::kState);
    };
    const bool scattered = std::ranges::any_of(first_.tensors, is_scattered);
    size_t compared = 0;
    for (History* const attempt : all_) {
      const AttemptRow& other = attempt->row();
      const bool same_layout = other.world_size == row_.world_size && attempt->nodes() == 1 &&
                               (self_ == nullptr || self_->nodes() == 1);
      if ((same_layout && !scattered) || !HasSameTensors(*attempt)) continue;
      for (const Point point : attempt->Points(kMaxCompared - compared)) {
        if (WeightsAt({attempt, point}) == Change::Match::kSame) return Place{attempt, point};
        if (++compared == kMaxCompared) return std::nullopt;
      }
    }
    return std::nullopt;
  }

  Lineage& lineage_;
  const AttemptRow& row_;
  const Start& start_;
  const Snapshot& first_;
  History* self_;
  std::vector<History*> earlier_;  // The attempts that took a step, newest first.
  std::vector<History*> all_;
};

std::optional<Descent> Lineage::Trace(const AttemptRow& attempt, const Start& start,
                                      const Snapshot& first, const std::string& offered) {
  return Tracer(*this, attempt, start, first).Find(offered);
}

}  // namespace gradwatch::daemon

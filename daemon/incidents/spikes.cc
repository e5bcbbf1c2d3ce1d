#include "daemon/incidents/spikes.h"

#include <algorithm>
#include <cmath>
#include <map>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "daemon/incidents/rule.h"
#include "daemon/incidents/wording.h"

namespace gradwatch::daemon {
namespace {

// Wrong values that a module has made lie in some row too, so such a spike is not the data's.
bool IsOfData(const Spike& spike) { return spike.in_batch() && !spike.in_module(); }

std::string Told(const Spike& spike) {
  const Origin origin = spike.Named();
  const Outlier& outlier = spike.outlier;
  const std::string rank = absl::StrCat("rank ", spike.rank, " on ", spike.host, ", ");
  const std::string place = PlaceOf(origin.batch);
  const std::string aside = place.empty() ? "" : absl::StrCat(" (", place, ")");
  if (IsOfData(spike)) {
    const bool has_others = outlier.others > 0 && origin.batch.sample;
    return absl::StrCat(
        rank, origin.batch.sample ? "" : "most rows of ", place, " (", Number(outlier.row),
        " times the median row's gradient",
        has_others ? absl::StrCat("; ", outlier.others, " more nearly as large") : "", ")");
  }
  if (spike.in_module()) {
    // With no other rank to compare, damaged weights look like a faulty device.
    const bool is_alone = spike.voters == 1 && spike.compared > 0 && !spike.in_batch();
    return absl::StrCat(
        rank, outlier.forward ? "in the forward" : "in the backward", " pass of ",
        Quoted(outlier.tensor),
        outlier.forward ? ", where the values grew " : ", where the gradient grew ",
        Number(outlier.jump), " times more than usual", aside,
        is_alone ? "; no row stands out, so look at the optimizer, then at the device" : "");
  }
  if (spike.in_rank()) {
    return absl::StrCat(rank, "whose gradient from the loss was ", Number(outlier.level),
                        " times its usual size", aside);
  }
  if (spike.compared == 0) return "the batch's rows could not be compared" + aside;
  if (spike.compared < spike.voters) {
    return absl::StrCat("no row stands out on ", spike.compared, " of the ", spike.voters, " ranks",
                        aside);
  }
  return "no row stands out, so look at the optimizer, or at the batch as a whole" + aside;
}

// Whether a spike came at the incident's start. If none did, the incident began slowly, and its
// spikes are no cause.
bool HasFirstSpike(const Incident& incident) {
  return !incident.origins.empty() &&
         std::abs(incident.origins.front().step - incident.first.step) < Rule::kClearSteps;
}

std::span<const RareNote> RareNotesOf(const Spike& spike) {
  return spike.Named().batch.notes.empty() ? std::span<const RareNote>() : spike.outlier.rare_notes;
}

}  // namespace

void AddSpike(Incident& incident, const Spike& spike) {
  std::vector<Spike>& all = incident.origins;
  const auto at = std::ranges::lower_bound(all, spike.sequence, {}, &Spike::sequence);
  if (at != all.end() && at->sequence == spike.sequence) {
    *at = Combine(*at, spike);
  } else {
    all.insert(at, spike);
  }
  if (all.size() > kMaxSpikeOrigins) all.erase(all.begin() + 1);
  NameFirstSpike(incident);
}

void NameFirstSpike(Incident& incident) {
  if (!HasFirstSpike(incident)) return;
  Origin named = incident.origins.front().Named();
  // The rule may have named the weight whose gradient rose most.
  if (named.tensor.empty() && incident.origin.phase == Phase::kUnknown) {
    named.tensor = incident.origin.tensor;
  }
  incident.origin = std::move(named);
}

std::string SpikeOrigins(const Incident& incident) {
  constexpr size_t kLatestTold = 4;
  const std::vector<Spike>& all = incident.origins;
  if (all.size() == 1 && all.front().step == incident.first.step) return Told(all.front());
  std::vector<std::string> parts;
  for (size_t i = 0; i < all.size(); ++i) {
    if (i > 0 && i + kLatestTold < all.size()) continue;
    parts.push_back(absl::StrCat("at step ", all[i].step, ", ", Told(all[i])));
  }
  return absl::StrJoin(parts, "; ");
}

std::string SpikeAdvice(const Incident& incident) {
  if (!HasFirstSpike(incident)) return "";
  const std::vector<Spike>& all = incident.origins;
  const auto most = [&](auto test) {
    return 2 * std::ranges::count_if(all, test) > std::ssize(all);
  };
  if (most(IsOfData)) return "look at that data, and filter out similar data";
  const auto on_that_rank = [&](const Spike& each) {
    return each.voters > 1 && each.Named().ranks == std::vector{all.back().rank};
  };
  if (!most(on_that_rank)) return "";
  return absl::StrCat("give the data of rank ", all.back().rank,
                      " to another rank; if the spikes stay on ", all.back().host, ", drain it");
}

std::string SharedNote(const Incident& incident, std::span<const Incident> all) {
  if (incident.origins.empty()) return "";
  // For each note: how many spikes have it, and the sum of its shares.
  std::map<std::string_view, std::pair<size_t, double>> found;
  for (const Spike& spike : incident.origins) {
    for (const RareNote& note : RareNotesOf(spike)) found[note.text] = {};
  }
  if (found.empty()) return "";
  size_t spikes = 0;
  for (const Incident& each : all) {
    spikes += each.origins.size();
    for (const Spike& spike : each.origins) {
      for (const auto& [text, share] : RareNotesOf(spike)) {
        if (const auto known = found.find(text); known != found.end()) {
          known->second = {known->second.first + 1, known->second.second + share};
        }
      }
    }
  }
  const auto& [text, best] = *std::ranges::max_element(found, {}, [](const auto& entry) {
    return std::pair(entry.second.first, -entry.second.second);
  });
  const auto count = static_cast<double>(best.first);
  const double share = best.second / count;
  if (best.first < 2 || count < 2 * share * static_cast<double>(spikes)) return "";
  return absl::StrCat(best.first, " of ", spikes, " spikes have ", std::string(text), ", as ",
                      share < 0.01 ? "under 1" : absl::StrCat(std::lround(100 * share)),
                      "% of the data before them did");
}

}  // namespace gradwatch::daemon

// The part of an Upload that chooses the steps whose tensors are archived.
#include <algorithm>
#include <cstdlib>

#include "absl/strings/str_cat.h"
#include "base/status.h"
#include "daemon/archive/upload.h"
#include "daemon/store/retention.h"

namespace gradwatch::daemon {
namespace {

constexpr char kFlight[] = "flight-";
constexpr int64_t kMostSampled = 10;  // Default intervals are multiples of this.

// A NaN that all ranks have alike is no reason for all nodes to archive theirs.
bool HoldsOrigin(const Incident& incident) {
  constexpr uint32_t kFewHolders = 64;
  return FamilyOf(incident.kind) == Family::kNonFinite && incident.origin.holders > 0 &&
         incident.origin.job_holders > 0 && incident.origin.job_holders <= kFewHolders;
}

// How round a sequence is, by the strides with which a store thins its history. Nodes so choose the
// same steps, and any number of the roundest are spread evenly.
int Roundness(int64_t sequence) {
  int level = 0;
  for (int64_t stride = 5; sequence % stride == 0 && stride < INT64_MAX / 4; ++level) {
    stride = static_cast<int64_t>(NextStride(stride));
  }
  return level;
}

}  // namespace

absl::Status Upload::PutTensors(const Writing& to, bool is_last,
                                const std::set<std::string>& reported) {
  const Head& head = to.head;
  bool has_history = KeepsTensors(head.name.ranks, head.row);
  const bool keeps = has_history;
  std::map<std::string, const Incident*> flights;
  std::map<Severity, size_t> counts;
  for (auto each = head.incidents.rbegin(); each != head.incidents.rend(); ++each) {
    const bool is_ours = keeps || reported.contains(each->id) || HoldsOrigin(*each) ||
                         objects_.contains(kFlight + each->id);
    if (is_ours && each->severity != Severity::kInfo &&
        ++counts[each->severity] <= kFlightsOfSeverity) {
      flights[kFlight + each->id] = &*each;
      // Without a history, the page's layers would seem to leap in those steps.
      has_history = true;
    }
  }
  std::erase_if(objects_, [&](const auto& entry) {
    if (!entry.first.starts_with(kFlight) || flights.contains(entry.first)) return false;
    outdated_.push_back(absl::StrCat(to.folder, "/nodes/", head.name.node, "/", entry.first));
    return objects_changed_ = true;
  });
  if (!has_history) return absl::OkStatus();

  std::set<int64_t> sequences;
  GW_RETURN_IF_ERROR(to.store.Ask(kAskSequences, {head.row.id}, [&](const Row& row) {
    if (is_last || row.Integer(0) < head.name.next_sequence) sequences.insert(row.Integer(0));
  }));
  const std::vector<int64_t> recorded(sequences.begin(), sequences.end());
  if (recorded.empty()) return absl::OkStatus();
  for (const auto& [name, incident] : flights) {
    GW_RETURN_IF_ERROR(PutFlight(to, *incident, recorded, is_last));
  }
  const auto history = objects_.find("history");
  const bool is_current = history != objects_.end() && history->second.last == recorded.back();
  return !is_current && (is_last || Now() >= history_due_) ? PutHistory(to, recorded)
                                                           : absl::OkStatus();
}

// A flight is written when the incident is raised, and again when the steps after it are there.
absl::Status Upload::PutFlight(const Writing& to, const Incident& incident,
                               const std::vector<int64_t>& recorded, bool is_last) {
  const bool is_halt = FamilyOf(incident.kind) == Family::kHalt;  // Only its last step tells.
  const int64_t first = incident.first.sequence - (is_halt ? 1 : 0);
  const int64_t raised = is_halt ? first : std::max(first, incident.raised.sequence);
  const int64_t end = raised + static_cast<int64_t>(is_halt ? 0 : kStepsAfterIncident);
  ObjectEntry entry{kFlight + incident.id, 0,
                    first - static_cast<int64_t>(is_halt ? 0 : kFlightSteps),
                    std::min(end, recorded.back())};
  if (const auto known = objects_.find(entry.name); known != objects_.end()) {
    const ObjectEntry& old = known->second;
    const bool has_raising = old.first == entry.first && old.last >= std::min(raised, entry.last);
    if (has_raising && (old.last == entry.last || (entry.last < end && !is_last))) {
      return absl::OkStatus();
    }
  }
  std::vector<int64_t> wanted(std::ranges::lower_bound(recorded, entry.first),
                              std::ranges::upper_bound(recorded, entry.last));
  std::ranges::stable_sort(wanted, {}, [&](int64_t sequence) {
    const int64_t distance = std::min(std::abs(sequence - first), std::abs(sequence - raised));
    return distance * (sequence % kMostSampled == 0 ? 1 : kMostSampled);
  });
  return PutRecords(
      to, std::move(entry), wanted,
      incident.severity == Severity::kCritical ? kCriticalFlightBytes : kWarningFlightBytes);
}

// The latest steps, and three times as many of the roundest.
absl::Status Upload::PutHistory(const Writing& to, const std::vector<int64_t>& recorded) {
  std::vector<int64_t> round(recorded.rbegin(), recorded.rend());
  std::ranges::stable_sort(round, std::greater(), Roundness);
  std::vector<int64_t> wanted;
  for (size_t i = 0; i < recorded.size(); ++i) {
    if (i % 3 == 0) wanted.push_back(recorded[recorded.size() - 1 - i / 3]);
    wanted.push_back(round[i]);
  }
  return PutRecords(to, {"history", 0, recorded.front(), recorded.back()}, wanted, kHistoryBytes);
}

absl::Status Upload::PutRecords(const Writing& to, ObjectEntry entry,
                                const std::vector<int64_t>& wanted, size_t most_bytes) {
  const int64_t attempt = to.head.row.id;
  ObjectWriter records;
  std::set<int64_t> taken;
  for (const int64_t sequence : wanted) {
    if (records.bytes() >= most_bytes) break;
    if (!taken.insert(sequence).second) continue;
    const absl::Status read =
        to.store.Ask(kAskRecords, {attempt, static_cast<uint64_t>(sequence)},
                     [&](const Row& row) { records.Add(kAskRecords.name, sequence, row); });
    if (!absl::IsDataLoss(read)) GW_RETURN_IF_ERROR(read);
  }
  entry.records.assign(taken.begin(), taken.end());
  // The names are read last and written first, so no record has a tensor that they lack.
  ObjectWriter names;
  GW_RETURN_IF_ERROR(to.store.Ask(kAskRanks, {attempt}, [&](Row row) {
    std::fill(row.values.begin() + 1, row.values.begin() + kCatalogColumn, Row::Value());
    names.Add(kAskRanks.name, 0, row);
  }));
  GW_RETURN_IF_ERROR(Put(to, {"tensors"}, names));
  const bool is_history = entry.name == "history";
  GW_RETURN_IF_ERROR(Put(to, std::move(entry), records));
  constexpr double kBytesPerSecond = 80'000;  // So the largest is written every five minutes.
  if (is_history) history_due_ = Now() + static_cast<double>(records.bytes()) / kBytesPerSecond;
  return absl::OkStatus();
}

}  // namespace gradwatch::daemon

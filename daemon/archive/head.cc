#include "daemon/archive/head.h"

#include <algorithm>
#include <set>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"
#include "base/status.h"
#include "daemon/incidents/safe_step.h"
#include "daemon/store/incident_codec.h"
#include "proto/codec.h"

namespace gradwatch::daemon {
namespace {

// What two nodes must have in common for one of them to speak for both.
using Story = std::set<std::string>;

absl::Status ReadAttempt(StoreSource& store, const std::string& job, const std::string& attempt,
                         Head::State state, Head& head) {
  GW_RETURN_IF_ERROR(store.Ask(kAskAttempts, {}, [&](const Row& stored) {
    if (stored.Bytes(1) != job || stored.Bytes(2) != attempt) return;
    head.row = AttemptRow::From(stored);
    if (state == Head::State::kToldToStop && !head.row.ended()) head.row.end = End::kCutShort;
    if (head.row.writer != Writer::kFromMemory) {
      head.row.writer = state == Head::State::kLeft ? Writer::kGone : Writer::kStoring;
    }
    Row row = stored;
    row.values[AttemptRow::kEndColumn] = static_cast<int64_t>(head.row.end);
    row.values[AttemptRow::kWriterColumn] = static_cast<int64_t>(head.row.writer);
    head.object.Add(kAskAttempts.name, 0, row);
  }));
  if (head.row.id == 0) return absl::NotFoundError("the store no longer has it");
  GW_RETURN_IF_ERROR(store.Ask(kAskOwners, {}, [&](const Row& row) {
    if (row.Integer(0) != head.row.id) return;
    head.row.owner = row.Text(1);
    head.object.Add(kAskOwners.name, 0, row);
  }));
  GW_RETURN_IF_ERROR(store.Ask(kAskUnseen, {}, [&](const Row& row) {
    if (row.Integer(0) == head.row.id) head.object.Add(kAskUnseen.name, 0, row);
  }));
  return store.Ask(kAskStarts, {head.row.id}, [&](const Row& row) {
    if (row.Integer(0) != head.row.id) return;
    head.start = Start::From(row);
    head.object.Add(kAskStarts.name, 0, row);
  });
}

absl::Status ReadIncidents(StoreSource& store, Head& head, Story& story) {
  GW_RETURN_IF_ERROR(store.Ask(kAskIncidents, {head.row.id}, [&](const Row& row) {
    head.object.Add(kAskIncidents.name, 0, row);
    if (auto incident = DecodeIncident(row.Bytes(0), head.row)) {
      head.incidents.push_back(*std::move(incident));
    }
  }));
  const Incident* worst = nullptr;
  for (const Incident& each : head.incidents) {
    if (each.severity == Severity::kInfo) continue;
    if (worst == nullptr || each.severity > worst->severity) worst = &each;
    const Origin& origin = each.origin;
    // Nodes cross a warning's limit at different steps, and that alone is no other story.
    const bool counts = each.severity == Severity::kCritical || each.harmful || each.ends_job();
    story.insert(absl::StrFormat(
        "%s %d %d %d %d %d %d %d %d", counts ? each.id : "", static_cast<int>(each.kind),
        static_cast<int>(each.severity), each.harmful, each.healed, each.open,
        static_cast<int>(origin.basis), origin.holders > 0, origin.ranks.empty()));
  }
  if (worst == nullptr) return absl::OkStatus();
  head.name.severity = static_cast<int64_t>(worst->severity);
  head.name.claim = WholePrecedence(*worst);
  const std::optional<Point> safe = SafePointOf(head.incidents, Doubts::kCount);
  head.name.safe = safe ? safe->sequence : HeadName::kAllSafe;
  return absl::OkStatus();
}

absl::Status ReadSaves(StoreSource& store, Head& head, Story& story) {
  std::vector<std::string> saves;
  GW_RETURN_IF_ERROR(store.Ask(kAskSaves, {head.row.id},
                               [&](const Row& row) { saves.emplace_back(row.Bytes(0)); }));
  auto first = saves.end();
  for (size_t bytes = 0; first != saves.begin() && bytes < Head::kMaxSaveBytes;) {
    bytes += (--first)->size();
  }
  for (; first != saves.end(); ++first, ++head.name.saves) {
    head.object.Add(kAskSaves.name, 0, Row{{*first}});
    const Checkpoint save = DecodeCheckpoint(*first).value_or(Checkpoint());
    story.insert(absl::StrCat(save.sequence.value_or(-1), " ", save.path, " ", save.nonfinite,
                              save.declarers >= head.row.local_ranks));
  }
  return absl::OkStatus();
}

}  // namespace

absl::StatusOr<Head> Head::Read(StoreSource& store, const std::string& job,
                                const std::string& attempt, State state) {
  // The attempt's row comes first, so that it has no step which the incidents have not seen.
  Head head;
  Story story;
  GW_RETURN_IF_ERROR(ReadAttempt(store, job, attempt, state, head));
  const AttemptRow& row = head.row;
  GW_RETURN_IF_ERROR(ReadIncidents(store, head, story));
  GW_RETURN_IF_ERROR(ReadSaves(store, head, story));
  GW_RETURN_IF_ERROR(store.Ask(kAskRanks, {.attempt = row.id, .limit = 1}, [&](const Row& rank) {
    head.object.Add(kAskRanks.name, 0, rank);
    head.name.ranks.push_back(rank.Integer(0));
  }));
  GW_RETURN_IF_ERROR(store.Ask(kAskAllDigests, {.attempt = row.id, .limit = 2 * kMaxCheckpoints},
                               [&](const Row& point) {
                                 head.object.Add(kAskAllDigests.name, 0, point);
                                 head.points.push_back(point.Integer(1));
                               }));
  const uint64_t from = row.next_sequence - std::min(row.next_sequence, kSteps);
  GW_RETURN_IF_ERROR(
      store.Ask(kAskSteps, {row.id, from, row.next_sequence - from},
                [&](const Row& step) { head.object.Add(kAskSteps.name, step.Integer(0), step); }));
  const std::optional<Descent> descent = head.start ? head.start->descent : std::nullopt;
  story.insert(absl::StrCat(static_cast<int>(row.end), " ", static_cast<int>(row.writer), " ",
                            descent ? absl::StrCat(descent->attempt, descent->proven) : ""));
  head.name.node = NodeOf(row);
  head.name.heard = static_cast<int64_t>(row.updated);
  head.name.next_sequence = static_cast<int64_t>(row.next_sequence);
  head.name.story = absl::StrFormat("%016x", StableHash(absl::StrJoin(story, "\n")));
  return head;
}

}  // namespace gradwatch::daemon

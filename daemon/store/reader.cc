#include "daemon/store/reader.h"

#include <algorithm>
#include <cstring>
#include <limits>
#include <utility>

#include "daemon/store/incident_codec.h"
#include "daemon/store/schema.h"
#include "proto/codec.h"

namespace gradwatch::daemon {
namespace {

Applied AppliedFrom(int64_t value) {
  const auto applied = static_cast<Applied>(value);
  return applied == Applied::kYes || applied == Applied::kNo ? applied : Applied::kUnknown;
}

End EndFrom(int64_t value) { return static_cast<End>(std::clamp<int64_t>(value, 0, 2)); }

template <class T>
std::vector<T> ArrayIn(std::string_view bytes) {
  std::vector<T> items(bytes.size() / sizeof(T));
  if (!items.empty()) std::memcpy(items.data(), bytes.data(), items.size() * sizeof(T));
  return items;
}

}  // namespace

AttemptRow AttemptRow::From(const Row& row) {
  return {.id = row.Integer(0),
          .job = row.Text(1),
          .name = row.Text(2),
          .key_hash = row.Integer(3),
          .node = row.Text(4),
          .world_size = static_cast<uint32_t>(row.Integer(5)),
          .local_ranks = static_cast<uint32_t>(row.Integer(6)),
          .started = row.Real(7).value_or(0),
          .updated = row.Real(8).value_or(0),
          .next_sequence = static_cast<uint64_t>(row.Integer(9)),
          .steps = static_cast<uint64_t>(row.Integer(10)),
          .overflow_steps = static_cast<uint64_t>(row.Integer(11)),
          .end = EndFrom(row.Integer(kEndColumn)),
          .last_applied = AppliedFrom(row.Integer(13)),
          .stride = static_cast<uint64_t>(std::max<int64_t>(row.Integer(14), 1)),
          .writer = static_cast<Writer>(std::clamp<int64_t>(row.Integer(kWriterColumn), 0, 3))};
}

Start Start::From(const Row& row) {
  Start start{.first_step = row.Integer(1),
              .numbered = row.Integer(2) != 0,
              .step_offset = row.Integer(3),
              .names = static_cast<uint64_t>(row.Integer(4)),
              .digest = static_cast<uint64_t>(row.Integer(5)),
              .loaded = std::string(row.Bytes(6)),
              .launch = row.Text(7),
              .suspect = row.IntegerOrNull(8)};
  if (row.Bytes(9).empty()) return start;
  start.descent = {row.Text(9),
                   row.Text(10),
                   {row.Integer(11), row.Integer(12)},
                   row.Integer(13) != 0,
                   row.Integer(14) != 0};
  return start;
}

void Reader::Ask(const Question& question, const StoreSource::Arguments& arguments,
                 const StoreSource::Visit& visit) {
  // A daemon that has stopped answering would cost a timeout for each further question.
  if (!absl::IsUnavailable(status_)) status_.Update(source_->Ask(question, arguments, visit));
}

std::vector<AttemptRow> Reader::Attempts() {
  std::vector<AttemptRow> attempts;
  Ask(kAskAttempts, {}, [&](const Row& row) { attempts.push_back(AttemptRow::From(row)); });
  std::map<int64_t, std::string> owners;
  Ask(kAskOwners, {}, [&](const Row& row) { owners[row.Integer(0)] = row.Text(1); });
  for (AttemptRow& each : attempts) each.owner = owners[each.id];
  Ask(kAskUnseen, {}, [&](const Row& row) {
    const auto of = std::ranges::find(attempts, row.Integer(0), &AttemptRow::id);
    if (of != attempts.end()) of->AddUnseen(row.Text(1));
  });
  return attempts;
}

void Reader::LoadRanks(int64_t attempt, Roster& roster, Catalogs catalogs) {
  Ask(kAskRanks, {.attempt = attempt, .limit = catalogs == Catalogs::kWithout},
      [&](const Row& row) {
        Rank& rank = roster.Join(row.Integer(0));
        rank.host = row.Text(1);
        rank.device = row.Text(2);
        rank.next_sequence = std::max<uint64_t>(rank.next_sequence, row.Integer(3));
        rank.dropped = std::max<uint64_t>(rank.dropped, row.Integer(4));
        if (const End end = EndFrom(row.Integer(5)); end != End::kNotYet && !rank.goodbye) {
          rank.goodbye = Goodbye{.interrupted = end == End::kCutShort};
        }
        absl::StatusOr<std::vector<TensorInfo>> catalog = DecodeCatalog(row.Bytes(kCatalogColumn));
        status_.Update(catalog.status());
        for (size_t i = rank.catalog.size(); catalog.ok() && i < catalog->size(); ++i) {
          roster.AddTensor(rank, std::move((*catalog)[i]));
        }
      });
}

std::vector<Incident> Reader::Incidents(const AttemptRow& attempt) {
  std::vector<Incident> incidents;
  Ask(kAskIncidents, {attempt.id}, [&](const Row& row) {
    if (std::optional<Incident> incident = DecodeIncident(row.Bytes(0), attempt)) {
      incidents.push_back(*std::move(incident));
    } else {
      status_.Update(absl::DataLossError("a stored incident is damaged"));
    }
  });
  return incidents;
}

std::vector<StepRow> Reader::Steps(int64_t attempt, uint64_t sequence, uint64_t limit) {
  std::vector<StepRow> steps;
  Ask(kAskSteps, {attempt, sequence, limit}, [&](const Row& row) {
    StepRow& step = steps.emplace_back(StepRow{.sequence = row.Integer(0),
                                               .step = row.Integer(1),
                                               .time = row.Real(2).value_or(0),
                                               .loss = row.Real(3),
                                               .grad_norm = row.Real(4),
                                               .loss_scale = row.Real(5),
                                               .learning_rate = row.Real(6),
                                               .previous_applied = AppliedFrom(row.Integer(8))});
    int64_t flags = row.Integer(7);
    for (const auto flag : kStepFlags) {
      step.*flag = (flags & 1) != 0;
      flags >>= 1;
    }
    if (step.bad_loss && !step.loss) step.loss = std::numeric_limits<double>::quiet_NaN();
  });
  return steps;
}

Reader::Saves Reader::SavesOf(int64_t attempt) {
  Saves saves;
  Ask(kAskCheckpoints, {attempt}, [&](const Row& row) {
    saves.checkpoints.push_back({std::string(row.Bytes(0)), row.Integer(1)});
  });
  Ask(kAskSaves, {attempt}, [&](const Row& row) {
    if (row.Bytes(0).empty()) {
      saves.some_lost = true;
    } else if (absl::StatusOr<Checkpoint> found = DecodeCheckpoint(row.Bytes(0)); found.ok()) {
      saves.checkpoints.push_back(*std::move(found));
    } else {
      status_.Update(found.status());
    }
  });
  return saves;
}

std::map<int64_t, Start> Reader::Starts(int64_t only) {
  std::map<int64_t, Start> starts;
  Ask(kAskStarts, {only}, [&](const Row& row) { starts[row.Integer(0)] = Start::From(row); });
  return starts;
}

std::vector<std::pair<int64_t, Point>> Reader::Matches(uint64_t digest) {
  std::vector<std::pair<int64_t, Point>> matches;
  Ask(kAskDigests, {static_cast<int64_t>(digest)}, [&](const Row& row) {
    matches.push_back({row.Integer(0), {row.Integer(1), row.Integer(2)}});
  });
  return matches;
}

std::vector<Point> Reader::Points(int64_t attempt, uint64_t limit) {
  std::vector<Point> points;
  Ask(kAskPoints, {.attempt = attempt, .limit = limit}, [&](const Row& row) {
    points.push_back({row.Integer(0), row.Integer(1)});
  });
  return points;
}

std::map<bool, Snapshot> Reader::Snapshots(int64_t attempt, int64_t sequence) {
  std::map<bool, Snapshot> snapshots;
  Ask(kAskSnapshots, {attempt, static_cast<uint64_t>(sequence)}, [&](const Row& row) {
    snapshots[row.Integer(0) != 0] = {.tensors = ArrayIn<Snapshot::Tensor>(row.Bytes(4)),
                                      .rates = ArrayIn<double>(row.Bytes(3)),
                                      .ranks = static_cast<uint32_t>(row.Integer(1)),
                                      .state_read = row.Integer(2) != 0};
  });
  return snapshots;
}

void Reader::LoadHashes(int64_t attempt, uint64_t sequence, Hashes& hashes) {
  Ask(kAskHashes, {attempt, sequence}, [&](const Row& row) {
    if (row.Bytes(2).size() < sizeof(StepHash)) return;
    std::memcpy(&hashes[row.Integer(0)][row.Integer(1)], row.Bytes(2).data(), sizeof(StepHash));
  });
}

std::optional<int64_t> Reader::LoadRows(const Question& question, int64_t attempt, int64_t sequence,
                                        RankRows& rows) {
  std::optional<int64_t> last;
  Ask(question, {attempt, static_cast<uint64_t>(sequence)}, [&](const Row& row) {
    last = std::max(row.Integer(0), last.value_or(sequence));
    rows[row.Integer(0)][row.Integer(1)] = row.Bytes(2);
  });
  return last;
}

std::vector<uint64_t> Reader::RecordedSequences(int64_t attempt, uint64_t from) {
  std::vector<uint64_t> sequences;
  Ask(kAskSequences, {attempt, from}, [&](const Row& row) { sequences.push_back(row.Integer(0)); });
  std::sort(sequences.begin(), sequences.end());
  sequences.erase(std::unique(sequences.begin(), sequences.end()), sequences.end());
  return sequences;
}

std::vector<RankStep> Reader::Records(int64_t attempt, uint64_t sequence, const Roster& roster) {
  std::vector<RankStep> records;
  Ask(kAskRecords, {attempt, sequence}, [&](const Row& row) {
    const auto rank = roster.ranks().find(row.Integer(0));
    if (rank == roster.ranks().end() || sequence >= rank->second.next_sequence) return;
    absl::StatusOr<StepRecord> record = DecodeStep(row.Bytes(1), rank->second.catalog.size());
    status_.Update(record.status());
    if (record.ok()) records.push_back({&rank->second, *std::move(record)});
  });
  return records;
}

}  // namespace gradwatch::daemon

#include "daemon/store/reader.h"

#include <limits>
#include <utility>

#include "daemon/store/incident_codec.h"
#include "daemon/store/schema.h"
#include "kernels/status.h"
#include "proto/codec.h"
#include "proto/enums.h"

namespace gradwatch::daemon {
namespace {

Applied AppliedFrom(int64_t value) { return KnownOrFirst(static_cast<int>(value), Applied::kNo); }

AttemptRow AttemptFrom(const Query& row) {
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
          .ended = row.Integer(12) != 0,
          .last_applied = AppliedFrom(row.Integer(13)),
          .stride = static_cast<uint64_t>(std::max<int64_t>(row.Integer(14), 1))};
}

}  // namespace

absl::StatusOr<Reader> Reader::Open(const std::string& path) {
  auto database = Database::Open(path, Database::Access::kRead);
  if (!database.ok()) return database.status();
  (*database)->Script("BEGIN");
  GW_RETURN_IF_ERROR(CheckSchema(**database));
  return Reader(*std::move(database));
}

std::vector<AttemptRow> Reader::Attempts() {
  std::vector<AttemptRow> attempts;
  for (Query row = database_->Select("SELECT * FROM attempts ORDER BY id"); row.Next();) {
    attempts.push_back(AttemptFrom(row));
  }
  return attempts;
}

std::optional<AttemptRow> Reader::FindAttempt(const std::string& job, const std::string& name) {
  Query row = database_->Select("SELECT * FROM attempts WHERE job = ? AND name = ?", job, name);
  return row.Next() ? std::optional(AttemptFrom(row)) : std::nullopt;
}

void Reader::LoadRanks(int64_t attempt, Roster& roster) {
  Query row = database_->Select(
      "SELECT rank, host, device, next_sequence, dropped, said_goodbye, data FROM ranks "
      "LEFT JOIN tensor_tables USING (attempt, rank) WHERE attempt = ? ORDER BY rank",
      attempt);
  while (row.Next()) {
    Rank& rank = roster.Join(row.Integer(0));
    rank.host = row.Text(1);
    rank.device = row.Text(2);
    rank.next_sequence = row.Integer(3);
    rank.dropped = row.Integer(4);
    if (row.Integer(5) != 0) rank.goodbye.emplace();
    absl::StatusOr<std::vector<TensorInfo>> table = DecodeTable(row.Bytes(6));
    status_.Update(table.status());
    if (!table.ok()) continue;
    for (size_t i = rank.table.size(); i < table->size(); ++i) {
      roster.AddTensor(rank, std::move((*table)[i]));
    }
  }
}

std::vector<Incident> Reader::Incidents(int64_t attempt) {
  std::vector<Incident> incidents;
  Query row =
      database_->Select("SELECT data FROM incidents WHERE attempt = ? ORDER BY rowid", attempt);
  while (row.Next()) {
    if (std::optional<Incident> incident = DecodeIncident(row.Bytes(0))) {
      incidents.push_back(*std::move(incident));
    } else {
      status_.Update(absl::DataLossError("a stored incident is damaged"));
    }
  }
  return incidents;
}

std::vector<StepRow> Reader::Steps(int64_t attempt, uint64_t sequence, int64_t limit) {
  std::vector<StepRow> steps;
  Query row = database_->Select(
      "SELECT sequence, step, time, loss, grad_norm, loss_scale, learning_rate, flags, "
      "previous_applied FROM steps WHERE attempt = ? AND sequence >= ? ORDER BY sequence LIMIT ?",
      attempt, sequence, limit);
  while (row.Next()) {
    StepRow& step = steps.emplace_back(StepRow{.sequence = static_cast<uint64_t>(row.Integer(0)),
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
  }
  return steps;
}

std::vector<uint64_t> Reader::RecordedSequences(int64_t attempt, uint64_t from) {
  std::vector<uint64_t> sequences;
  Query row = database_->Select(
      "SELECT DISTINCT sequence FROM records WHERE attempt = ? AND sequence >= ? ORDER BY sequence",
      attempt, from);
  while (row.Next()) sequences.push_back(row.Integer(0));
  return sequences;
}

std::vector<RankStep> Reader::Records(int64_t attempt, uint64_t sequence, const Roster& roster) {
  std::vector<RankStep> records;
  Query row = database_->Select("SELECT rank, data FROM records WHERE attempt = ? AND sequence = ?",
                                attempt, sequence);
  while (row.Next()) {
    const auto rank = roster.ranks().find(row.Integer(0));
    if (rank == roster.ranks().end()) {
      status_.Update(absl::DataLossError("a stored record has no rank"));
      continue;
    }
    absl::StatusOr<StepRecord> record = DecodeStep(row.Bytes(1), rank->second.table.size());
    status_.Update(record.status());
    if (record.ok()) records.push_back({&rank->second, *std::move(record)});
  }
  return records;
}

absl::Status Reader::TakeStatus() {
  status_.Update(database_->TakeStatus());
  return std::exchange(status_, absl::OkStatus());
}

}  // namespace gradwatch::daemon

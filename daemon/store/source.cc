#include "daemon/store/source.h"

#include <filesystem>
#include <utility>

#include "base/file_lock.h"
#include "base/status.h"
#include "daemon/store/attempt_row.h"
#include "daemon/store/record_file.h"
#include "daemon/store/schema.h"
#include "proto/unheard_file.h"

namespace gradwatch::daemon {
namespace {

class DatabaseSource final : public StoreSource {
 public:
  DatabaseSource(std::shared_ptr<Database> database, const std::string& path)
      : database_(std::move(database)), folder_(std::filesystem::path(path).parent_path()) {}

  absl::Status Ask(const Question& question, const Arguments& arguments,
                   const Visit& visit) override {
    if (&question == &kAskAttempts) {
      const auto writer = static_cast<int64_t>(FindWriter());
      Select(question.sql, arguments, [&](Row row) {
        row.values.emplace_back(writer);
        visit(row);
      });
    } else if (question.later == nullptr || HasTable(*database_, question.later)) {
      Select(question.sql, arguments, visit);
    }
    if (&question == &kAskSaves) VisitUnheard(arguments.attempt, visit);
    absl::Status filed;
    if (&question == &kAskSequences && HasFiledRecords(*database_)) {
      Select("SELECT DISTINCT sequence FROM filed_records WHERE attempt = ?1 AND sequence >= ?2",
             arguments, visit);
    } else if (&question == &kAskRecords && HasFiledRecords(*database_)) {
      filed = ReadFiledRecords(*database_, folder_ / kRecordFile, arguments.attempt,
                               arguments.sequence, [&](int64_t rank, std::string_view record) {
                                 visit(Row{{rank, record}});
                               });
    }
    // In the daemon's own transaction, the commit must still meet the error.
    GW_RETURN_IF_ERROR(database_->in_transaction() ? database_->status() : database_->TakeStatus());
    return filed;
  }

 private:
  Writer FindWriter() const {
    const std::string lock = folder_ / kLockFile;
    if (FileLock::HasFlag(lock, kDaemonStores)) return Writer::kStoring;
    return FileLock::HasFlag(lock, kDaemonRuns) ? Writer::kStopped : Writer::kGone;
  }

  void VisitUnheard(int64_t attempt, const Visit& visit) const {
    const std::string file = UnheardFile(folder_, attempt);
    if (std::error_code ignored; !std::filesystem::exists(file, ignored)) return;
    const std::vector<std::string> checkpoints = ReadUnheard(file);
    if (checkpoints.empty()) visit({});
    for (const std::string_view each : checkpoints) visit(Row{{each}});
  }

  void Select(const char* sql, const Arguments& arguments, const Visit& visit) {
    for (Query query = database_->Select(sql, arguments.attempt, arguments.sequence,
                                         arguments.limit, kStepsInAnswer);
         query.Next();) {
      visit(query.row());
    }
  }

  const std::shared_ptr<Database> database_;
  const std::filesystem::path folder_;
};

}  // namespace

std::unique_ptr<StoreSource> SourceOf(std::shared_ptr<Database> database, const std::string& path) {
  return std::make_unique<DatabaseSource>(std::move(database), path);
}

absl::StatusOr<std::unique_ptr<StoreSource>> OpenFileSource(const std::string& path) {
  auto database = Database::Open(path, Database::Access::kRead);
  if (!database.ok()) return database.status();
  GW_RETURN_IF_ERROR(CheckSchema(**database));
  return SourceOf(*std::move(database), path);
}

}  // namespace gradwatch::daemon

#include "daemon/store/source.h"

#include <filesystem>
#include <utility>

#include "base/status.h"
#include "daemon/store/record_file.h"
#include "daemon/store/schema.h"

namespace gradwatch::daemon {
namespace {

class DatabaseSource final : public StoreSource {
 public:
  DatabaseSource(std::shared_ptr<Database> database, const std::string& path)
      : database_(std::move(database)),
        record_file_(std::filesystem::path(path).replace_filename(kRecordFile)) {}

  absl::Status Ask(const Question& question, const Arguments& arguments,
                   const Visit& visit) override {
    if (!question.later || HasTable(*database_, std::string(question.name))) {
      Select(question.sql, arguments, visit);
    }
    absl::Status filed;
    if (&question == &kAskSequences && HasFiledRecords(*database_)) {
      Select("SELECT DISTINCT sequence FROM filed_records WHERE attempt = ?1 AND sequence >= ?2",
             arguments, visit);
    } else if (&question == &kAskRecords && HasFiledRecords(*database_)) {
      filed = ReadFiledRecords(*database_, record_file_, arguments.attempt, arguments.sequence,
                               [&](int64_t rank, std::string_view record) {
                                 visit(Row{{rank, record}});
                               });
    }
    GW_RETURN_IF_ERROR(database_->TakeStatus());
    return filed;
  }

 private:
  void Select(const char* sql, const Arguments& arguments, const Visit& visit) {
    for (Query query = database_->Select(sql, arguments.attempt, arguments.sequence,
                                         arguments.limit, kStepsInAnswer);
         query.Next();) {
      visit(query.row());
    }
  }

  const std::shared_ptr<Database> database_;
  const std::string record_file_;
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

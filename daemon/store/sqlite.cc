#include "daemon/store/sqlite.h"

#include <sqlite3.h>

#include <cerrno>
#include <system_error>

#include "absl/strings/str_cat.h"
#include "base/file_lock.h"

namespace gradwatch::daemon {
namespace {

Row::Value ValueAt(sqlite3_stmt* statement, int column) {
  switch (sqlite3_column_type(statement, column)) {
    case SQLITE_NULL:
      return {};
    case SQLITE_INTEGER:
      return int64_t{sqlite3_column_int64(statement, column)};
    case SQLITE_FLOAT:
      return sqlite3_column_double(statement, column);
    default:
      const auto* bytes = static_cast<const char*>(sqlite3_column_blob(statement, column));
      return std::string_view(bytes, sqlite3_column_bytes(statement, column));
  }
}

}  // namespace

Query::~Query() {
  if (statement_ != nullptr) sqlite3_reset(statement_);
}

bool Query::Next() {
  if (statement_ == nullptr || !database_.status_.ok()) return false;
  const int code = sqlite3_step(statement_);
  if (code != SQLITE_ROW && code != SQLITE_DONE) database_.Check(code);
  if (code != SQLITE_ROW) return false;
  row_.values.resize(sqlite3_column_count(statement_));
  for (size_t i = 0; i < row_.values.size(); ++i) row_.values[i] = ValueAt(statement_, i);
  return true;
}

int Query::Parameters() const {
  return statement_ == nullptr ? 0 : sqlite3_bind_parameter_count(statement_);
}

void Query::BindInteger(int index, int64_t value) {
  database_.Check(sqlite3_bind_int64(statement_, index, value));
}

void Query::Bind(int index, std::optional<double> value) {
  database_.Check(value ? sqlite3_bind_double(statement_, index, *value)
                        : sqlite3_bind_null(statement_, index));
}

void Query::Bind(int index, const std::string& text) {
  // NOLINTNEXTLINE(performance-no-int-to-ptr): SQLITE_TRANSIENT is such a cast.
  database_.Check(sqlite3_bind_text64(statement_, index, text.data(), text.size(), SQLITE_TRANSIENT,
                                      SQLITE_UTF8));
}

void Query::Bind(int index, Blob blob) {
  const char* bytes = blob.bytes.empty() ? "" : blob.bytes.data();
  database_.Check(sqlite3_bind_blob64(statement_, index, bytes, blob.bytes.size(), SQLITE_STATIC));
}

absl::StatusOr<std::unique_ptr<Database>> Database::Open(const std::string& path, Access access) {
  const int flags =
      access == Access::kRead ? SQLITE_OPEN_READONLY : SQLITE_OPEN_READWRITE | SQLITE_OPEN_CREATE;
  sqlite3* handle = nullptr;
  const int code = sqlite3_open_v2(path.c_str(), &handle, flags | SQLITE_OPEN_NOMUTEX, nullptr);
  std::unique_ptr<Database> database(new Database(handle));
  database->Check(code);
  if (code != SQLITE_OK) return database->TakeStatus();
  sqlite3_busy_timeout(handle, 2000);
  // Without this, merely closing a store that was refused would write its log into it.
  sqlite3_db_config(handle, SQLITE_DBCONFIG_NO_CKPT_ON_CLOSE, 1, nullptr);
  return database;
}

Database::~Database() {
  for (const auto& [sql, statement] : statements_) sqlite3_finalize(statement);
  sqlite3_close(handle_);
}

void Database::Script(const char* sql) {
  if (status_.ok()) Check(sqlite3_exec(handle_, sql, nullptr, nullptr, nullptr));
}

bool Database::in_transaction() const { return sqlite3_get_autocommit(handle_) == 0; }

void Database::EndTransaction() {
  if (in_transaction()) Run("COMMIT");
  if (in_transaction()) sqlite3_exec(handle_, "ROLLBACK", nullptr, nullptr, nullptr);
}

sqlite3_stmt* Database::Prepare(const char* sql) {
  if (!status_.ok()) return nullptr;
  sqlite3_stmt*& statement = statements_[sql];
  if (statement == nullptr) Check(sqlite3_prepare_v2(handle_, sql, -1, &statement, nullptr));
  // Writing to a damaged file could destroy what can still be recovered from it.
  if (damaged_ && statement != nullptr && sqlite3_stmt_readonly(statement) == 0) {
    status_ = absl::DataLossError("it is damaged");
    return nullptr;
  }
  return statement;
}

int64_t Database::Changes() const { return status_.ok() ? sqlite3_changes(handle_) : 0; }

void Database::Check(int code) {
  if (code == SQLITE_OK || !status_.ok()) return;
  const bool damaged = code == SQLITE_CORRUPT || code == SQLITE_NOTADB;
  const int open_error = code == SQLITE_CANTOPEN ? sqlite3_system_errno(handle_) : 0;
  const bool full = code == SQLITE_FULL || code == SQLITE_IOERR || IsDiskFull(open_error);
  std::string message = sqlite3_errmsg(handle_);
  if (open_error == EMFILE || open_error == ENFILE) {
    absl::StrAppend(&message, ": ", std::generic_category().message(open_error));
  }
  Fail({damaged ? absl::StatusCode::kDataLoss
        : full  ? absl::StatusCode::kResourceExhausted
                : absl::StatusCode::kUnavailable,
        message});
}

void Database::Fail(const absl::Status& status) {
  if (!status_.ok()) return;
  status_ = status;
  damaged_ |= absl::IsDataLoss(status);
}

void Database::Interrupt() { sqlite3_interrupt(handle_); }

}  // namespace gradwatch::daemon

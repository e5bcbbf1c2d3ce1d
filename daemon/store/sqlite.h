// The little of SQLite that the store uses. Every value is a bound parameter, never part of the
// SQL.
#pragma once

#include <concepts>
#include <cstdint>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <type_traits>

#include "absl/status/statusor.h"
#include "daemon/store/row.h"

struct sqlite3;
struct sqlite3_stmt;

namespace gradwatch::daemon {

struct Blob {
  std::string_view bytes;
};

class Database;

// A statement with its parameters bound. It must end before the same SQL runs again.
class Query {
 public:
  Query(const Query&) = delete;
  ~Query();

  // Moves to the next row. False at the end, and after any error of the Database.
  bool Next();

  const Row& row() const { return row_; }

 private:
  friend class Database;

  template <class... Values>
  Query(Database& database, sqlite3_stmt* statement, const Values&... values)
      : database_(database), statement_(statement) {
    [[maybe_unused]] int index = 0;
    [[maybe_unused]] const int parameters = Parameters();
    ((++index <= parameters ? Bind(index, values) : void()), ...);
  }

  template <class T>
  requires std::is_integral_v<T> || std::is_enum_v<T>
  void Bind(int index, T value) { BindInteger(index, static_cast<int64_t>(value)); }
  int Parameters() const;
  void BindInteger(int index, int64_t value);
  void Bind(int index, std::optional<double> value);
  template <std::same_as<int64_t> T>
  void Bind(int index, std::optional<T> value) {
    value ? BindInteger(index, *value) : Bind(index, std::optional<double>());
  }
  void Bind(int index, const std::string& text);
  void Bind(int index, Blob blob);

  Database& database_;
  sqlite3_stmt* const statement_;
  Row row_;
};

// One connection, for one thread at a time. The first error sticks, and later statements do nothing
// until it is taken, so a run of statements needs one check at its end.
class Database {
 public:
  enum class Access { kRead, kWrite };

  static absl::StatusOr<std::unique_ptr<Database>> Open(const std::string& path, Access access);
  ~Database();

  // Any number of statements, without parameters.
  void Script(const char* sql);

  // `sql` is a literal: its statement is cached by address. A Blob must outlive the Query.
  // Values beyond its last parameter are ignored.
  template <class... Values>
  Query Select(const char* sql, const Values&... values) {
    return Query(*this, Prepare(sql), values...);
  }

  // Returns the number of rows changed.
  template <class... Values>
  int64_t Run(const char* sql, const Values&... values) {
    Select(sql, values...).Next();
    return Changes();
  }

  // The first column of the first row, or 0.
  template <class... Values>
  int64_t Scalar(const char* sql, const Values&... values) {
    Query query = Select(sql, values...);
    return query.Next() ? query.row().Integer(0) : 0;
  }

  // Commits if no error has occurred, and rolls back otherwise.
  void EndTransaction();

  bool in_transaction() const;

  // Records `status` as if a statement had failed with it.
  void Fail(const absl::Status& status);

  // From any thread: ends the statement that is running.
  void Interrupt();

  // Whether any statement has met damage. From then on nothing is written.
  bool damaged() const { return damaged_; }

  const absl::Status& status() const { return status_; }

  // DataLoss for damage, and ResourceExhausted for a disk that is full or failing.
  absl::Status TakeStatus() { return std::exchange(status_, absl::OkStatus()); }

 private:
  friend class Query;

  explicit Database(sqlite3* handle) : handle_(handle) {}
  sqlite3_stmt* Prepare(const char* sql);
  int64_t Changes() const;
  void Check(int code);

  sqlite3* const handle_;
  std::map<const char*, sqlite3_stmt*> statements_;
  absl::Status status_;
  bool damaged_ = false;
};

}  // namespace gradwatch::daemon

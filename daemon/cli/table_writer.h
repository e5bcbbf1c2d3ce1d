#pragma once

#include <cstdint>
#include <cstdio>
#include <optional>
#include <string>
#include <string_view>
#include <utility>
#include <variant>
#include <vector>

namespace gradwatch::daemon {

// Nothing, or a value. Text has been through Printable.
using Cell = std::variant<std::monostate, bool, int64_t, double, std::string_view>;

template <class T>
Cell CellOf(const std::optional<T>& value) {
  return value ? Cell(*value) : Cell();
}

// Writes rows as CSV with a header, or as JSON Lines.
class TableWriter {
 public:
  enum class Format { kCsv, kJsonLines };

  TableWriter(std::FILE* file, Format format, std::vector<std::string> columns);

  void Write(const std::vector<Cell>& cells);

 private:
  void Append(const Cell& cell);
  void AppendText(std::string_view text);

  std::FILE* const file_;
  const Format format_;
  const std::vector<std::string> columns_;
  std::string line_;
};

}  // namespace gradwatch::daemon

#include "daemon/cli/table_writer.h"

#include <array>
#include <charconv>
#include <cmath>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"

namespace gradwatch::daemon {

TableWriter::TableWriter(std::FILE* file, Format format, std::vector<std::string> columns)
    : file_(file), format_(format), columns_(std::move(columns)) {
  if (format_ == Format::kCsv) std::fprintf(file_, "%s\n", absl::StrJoin(columns_, ",").c_str());
}

void TableWriter::Write(const std::vector<Cell>& cells) {
  const bool json = format_ == Format::kJsonLines;
  line_ = json ? "{" : "";
  for (size_t i = 0; i < cells.size(); ++i) {
    if (i > 0) line_ += ',';
    if (json) absl::StrAppend(&line_, "\"", columns_[i], "\":");
    Append(cells[i]);
  }
  line_ += json ? "}\n" : "\n";
  std::fwrite(line_.data(), 1, line_.size(), file_);
}

void TableWriter::Append(const Cell& cell) {
  const bool json = format_ == Format::kJsonLines;
  if (const auto* flag = std::get_if<bool>(&cell)) {
    line_ += json ? (*flag ? "true" : "false") : (*flag ? "1" : "0");
  } else if (const auto* integer = std::get_if<int64_t>(&cell)) {
    absl::StrAppend(&line_, *integer);
  } else if (const auto* text = std::get_if<std::string_view>(&cell)) {
    AppendText(*text);
  } else if (const auto* real = std::get_if<double>(&cell); real == nullptr) {
    line_ += json ? "null" : "";
  } else if (std::isfinite(*real)) {
    std::array<char, 32> digits{};
    line_.append(digits.data(), std::to_chars(digits.begin(), digits.end(), *real).ptr);
  } else {
    const char* name = std::isnan(*real) ? "NaN" : *real > 0 ? "Infinity" : "-Infinity";
    absl::StrAppend(&line_, json ? "\"" : "", name, json ? "\"" : "");
  }
}

void TableWriter::AppendText(std::string_view text) {
  const bool json = format_ == Format::kJsonLines;
  const bool quoted = json || text.find_first_of(",;\"") != std::string_view::npos;
  if (quoted) line_ += '"';
  // A spreadsheet would run such a cell as a formula.
  if (!json && text.find_first_of("=+-@") == 0) line_ += '\'';
  for (const char c : text) {
    if (c == '"' || (json && c == '\\')) line_ += json ? '\\' : '"';
    line_ += c;
  }
  if (quoted) line_ += '"';
}

}  // namespace gradwatch::daemon

#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <variant>
#include <vector>

#include "base/text.h"

namespace gradwatch::daemon {

// A row of a store. A column that is missing, or of another type, reads as null.
struct Row {
  using Value = std::variant<std::monostate, int64_t, double, std::string_view>;

  std::vector<Value> values;

  int64_t Integer(size_t column) const { return Get<int64_t>(column).value_or(0); }
  std::optional<int64_t> IntegerOrNull(size_t column) const { return Get<int64_t>(column); }
  std::optional<double> Real(size_t column) const { return Get<double>(column); }
  // Until the next row.
  std::string_view Bytes(size_t column) const { return Get<std::string_view>(column).value_or(""); }
  std::string Text(size_t column) const { return Printable(Bytes(column)); }

 private:
  template <class T>
  std::optional<T> Get(size_t column) const {
    const T* value = column < values.size() ? std::get_if<T>(&values[column]) : nullptr;
    return value == nullptr ? std::nullopt : std::optional(*value);
  }
};

}  // namespace gradwatch::daemon

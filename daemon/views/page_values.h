// Numbers and tables, as the page's script takes them.
#pragma once

#include <cmath>
#include <cstdint>
#include <nlohmann/json.hpp>
#include <optional>

#include "daemon/views/evidence.h"

namespace gradwatch::daemon {

using PageJson = nlohmann::json;

// To five digits, in a form that prints as short. Non-finite values become null.
inline PageJson Rounded(std::optional<double> value) {
  constexpr int kDecimals = 4;
  if (!value || !std::isnormal(*value)) return value == 0 ? PageJson(0) : PageJson();
  const double exponent = std::floor(std::log10(std::fabs(*value))) - kDecimals;
  const double power = std::pow(10, std::fabs(exponent));
  return exponent < 0 ? std::round(*value * power) / power : std::round(*value / power) * power;
}

inline PageJson ToJson(const Table& table) {
  PageJson rows = PageJson::array();
  for (const Table::Row& row : table.rows)
    rows.push_back({{"cells", row.cells}, {"marked", row.marked}});
  return {{"title", table.title},
          {"columns", table.columns},
          {"rows", rows},
          {"text", table.text_columns}};
}

}  // namespace gradwatch::daemon

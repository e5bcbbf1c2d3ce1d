// A JSON object with a whole series under each name, as Megatron's tests, Keras and pandas write.
#include <map>
#include <nlohmann/json.hpp>

#include "absl/strings/ascii.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_replace.h"
#include "base/status.h"
#include "daemon/replay/keyed_rows.h"
#include "daemon/replay/numbers.h"

namespace gradwatch::daemon {
namespace {

constexpr size_t kMaxSeriesBytes = 16 << 20;  // It is read whole.
constexpr size_t kLongestParent = 64;

// By step: each name and its value.
using SeriesTable = std::map<int64_t, std::vector<std::pair<std::string_view, std::string>>>;

// One object with nothing after it, in which a list of numbers or a numbered key begins, and no
// list of entries.
bool HasSeries(std::string_view head) {
  std::string tight;
  int depth = 0;
  for (const char c : head) {
    if (absl::ascii_isspace(c)) continue;
    if (depth == 0 && (c != '{' || !tight.empty())) return false;
    depth += c == '{' ? 1 : c == '}' ? -1 : 0;
    tight += c;
  }
  for (const std::string_view opening : {":{\"", ":["}) {
    for (size_t at = 0; (at = tight.find(opening, at)) != std::string::npos;) {
      at += opening.size();
      if (absl::ascii_isdigit(tight[at]) || tight[at] == '-')
        return tight.find(":[{") == std::string::npos;
    }
  }
  return false;
}

// A nested key keeps its parent's: "train/loss".
std::map<std::string, const nlohmann::json*> SeriesIn(const nlohmann::json& document) {
  std::map<std::string, const nlohmann::json*> all;
  for (const auto& [name, value] : document.items()) {
    if (value.is_structured()) all[name] = &value;
    if (!value.is_object() || value.contains("values")) continue;
    for (const auto& [inner, series] : value.items()) {
      if (series.is_array())
        all[absl::StrCat(name.substr(0, kLongestParent), "/", inner)] = &series;
    }
  }
  return all;
}

void AddSeries(const std::string& name, const nlohmann::json& series, SeriesTable& table) {
  const bool wrapped = series.is_object() && series.contains("values");
  const auto setting = [&](const char* key, int64_t otherwise) -> int64_t {
    const bool given = wrapped && series.contains(key) && series[key].is_number_integer();
    return given ? series[key].get<int32_t>() : otherwise;
  };
  const nlohmann::json& values = wrapped ? series["values"] : series;
  if (!values.is_structured()) return;
  int64_t next = setting("start_step", 0);
  for (const auto& item : values.items()) {
    const std::optional<int64_t> step = values.is_array() ? next : ParseStep(item.key(), '.');
    next += setting("step_interval", 1);
    const nlohmann::json& value = item.value();
    if (!step || value.is_structured()) continue;
    table[*step].emplace_back(name, value.is_string() ? value.get<std::string>() : value.dump());
  }
}

}  // namespace

absl::Status ReadJsonSeries(Source& source, const ColumnChoice& choice, RowBuilder& rows) {
  if (!HasSeries(source.head())) return absl::NotFoundError("no series");
  std::string text;
  while (const std::optional<std::string_view> block = source.NextBlock()) {
    if (text.append(*block).size() > kMaxSeriesBytes) {
      return absl::ResourceExhaustedError("it is one JSON object of more than 16 MiB");
    }
  }
  // Python writes these bare, which is not JSON.
  absl::StrReplaceAll({{"\"NaN\"", "\"nan\""},
                       {"NaN", "\"nan\""},
                       {"\"Infinity\"", "\"inf\""},
                       {"Infinity", "\"inf\""},
                       {"-Infinity", "\"-inf\""}},
                      &text);
  const auto json = nlohmann::json::parse(text, nullptr, /*allow_exceptions=*/false);
  if (!json.is_object()) return absl::InvalidArgumentError("its JSON is damaged or cut off");
  SeriesTable table;
  bool has_steps = false;
  const auto all = SeriesIn(json);
  for (const auto& [name, series] : all) {
    AddSeries(name, *series, table);
    has_steps |= Fit(name, kStepRole, choice) > 0;
  }
  rows.account.format = "JSON series";
  rows.unit = "step";
  KeyedRows keyed(choice, rows);
  for (const auto& [step, values] : table) {
    const std::string number = absl::StrCat(step);
    std::vector<Pair> pairs;
    if (!has_steps) pairs.push_back({"step", number});
    for (const auto& [name, value] : values) pairs.push_back({name, value});
    GW_RETURN_IF_ERROR(keyed.Add(pairs, step, false));
  }
  return keyed.Finish();
}

}  // namespace gradwatch::daemon

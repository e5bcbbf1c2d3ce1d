#include "daemon/views/page.h"

#include <algorithm>
#include <cmath>
#include <nlohmann/json.hpp>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_replace.h"
#include "daemon/incidents/verdict.h"
#include "daemon/incidents/wording.h"
#include "daemon/merge/headroom.h"
#include "daemon/views/evidence.h"

namespace gradwatch::daemon {
namespace {

using Json = nlohmann::json;

constexpr char kTemplate[] =
#include "page.inc"
    ;

constexpr uint64_t kMaxBuckets = 800;
constexpr uint64_t kMaxColumns = 160;
constexpr size_t kMaxLayers = 96;
constexpr size_t kMaxRanks = 16;
constexpr size_t kMaxIncidents = 100;
constexpr size_t kMaxExplained = 6;
constexpr size_t kMaxLinks = 30;

// Non-finite values become null.
Json Rounded(std::optional<double> value) {
  constexpr double kDigits = 1e4;
  if (!value || !std::isnormal(*value)) return value == 0 ? Json(0) : Json();
  const double unit = std::pow(10, std::floor(std::log10(std::fabs(*value))));
  return std::round(*value / unit * kDigits) / kDigits * unit;
}

Json ToJson(const Table& table) {
  Json rows = Json::array();
  for (const Table::Row& row : table.rows)
    rows.push_back({{"cells", row.cells}, {"marked", row.marked}});
  return {{"title", table.title},
          {"columns", table.columns},
          {"rows", rows},
          {"text", table.text_columns}};
}

// Keeps each bucket's extremes, so that a one-step spike still shows among a million steps.
Json Curves(History& history) {
  struct Range {
    double low = INFINITY;
    double high = -INFINITY;
    double sum = 0;
    double count = 0;

    void Add(std::optional<double> value) {
      if (!value || !std::isfinite(*value)) return;
      *this = {std::min(low, *value), std::max(high, *value), sum + *value, count + 1};
    }
    Json ToJson() const {
      return count == 0 ? Json() : Json{Rounded(low), Rounded(sum / count), Rounded(high)};
    }
  };
  struct Bucket {
    Point first;
    Range loss;
    Range norm;
    bool overflow = false;
  };
  const uint64_t width = history.row().steps / kMaxBuckets + 1;
  std::vector<Bucket> buckets;
  uint64_t seen = 0;
  history.ForEachStep([&](const StepRow& step, Applied) {
    if (seen++ % width == 0) buckets.push_back({{step.sequence, step.step}});
    buckets.back().loss.Add(step.loss);
    buckets.back().norm.Add(step.grad_norm);
    buckets.back().overflow |= step.overflow();
  });
  Json curves = Json::array();
  for (const Bucket& bucket : buckets) {
    curves.push_back({{"at", bucket.first.sequence},
                      {"step", bucket.first.step},
                      {"loss", bucket.loss.ToJson()},
                      {"norm", bucket.norm.ToJson()},
                      {"overflow", bucket.overflow}});
  }
  return curves;
}

// One recorded step for each stretch of the run: an incident's first, where there is one.
std::vector<uint64_t> ChooseColumns(History& history, const std::vector<Incident>& incidents) {
  const uint64_t width = history.row().next_sequence / kMaxColumns + 1;
  const std::vector<uint64_t> recorded = history.RecordedSequences();
  std::map<uint64_t, uint64_t> chosen;
  for (const uint64_t sequence : recorded) chosen[sequence / width] = sequence;
  for (const Incident& incident : incidents) {
    const uint64_t first = incident.first.sequence;
    if (std::binary_search(recorded.begin(), recorded.end(), first)) chosen[first / width] = first;
  }
  std::vector<uint64_t> columns;
  columns.reserve(chosen.size());
  for (const auto& [stretch, sequence] : chosen) columns.push_back(sequence);
  return columns;
}

// The tensors nearest to the top of their formats.
Table Headroom(const ClosedStep& step) {
  constexpr size_t kRows = 6;
  std::vector<std::pair<double, const Observation*>> shares;
  for (const Observation& seen : step.tensors) {
    const Kind kind = step.roster->tensors()[seen.tensor].kind;
    if (kind != Kind::kLoss && kind != Kind::kLocalGrad && seen.known_dtype &&
        seen.summary.abs_max() > 0) {
      shares.emplace_back(ShareOfRange(seen, step.loss_scale.value_or(1)), &seen);
    }
  }
  std::stable_sort(shares.begin(), shares.end(),
                   [](auto& a, auto& b) { return a.first > b.first; });
  shares.resize(std::min(shares.size(), kRows));
  Table table{absl::StrCat("Nearest to the top of their format at step ", step.step),
              {"tensor", "kind", "format", "abs max", "doublings left", "underflow in fp16"},
              {},
              3};
  for (const auto& [share, seen] : shares) {
    const TensorInfo& tensor = step.roster->tensors()[seen->tensor];
    const Summary& s = seen->summary;
    table.rows.push_back(
        {{tensor.name, std::string(NameOf(tensor.kind)), std::string(NameOf(seen->dtype)),
          Number(s.abs_max()), Number(-std::log2(share)),
          Number(100.0 * static_cast<double>(s.underflow) /
                 static_cast<double>(std::max<int64_t>(s.count, 1))) +
              "%"},
         share >= 0.5});
  }
  return table;
}

void AddColumns(History& history, const std::vector<Incident>& incidents, Json& page) {
  std::vector<std::string_view> layers;
  std::map<std::string_view, size_t> positions;
  std::vector<std::map<size_t, Summary>> columns;
  std::map<uint32_t, Json> ranks;
  for (const Incident& incident : incidents) {
    const std::vector<uint32_t> named = incident.origin.Named().ranks;
    if (!named.empty() && ranks.size() < kMaxRanks) ranks[named.front()];
  }
  for (const uint64_t sequence : ChooseColumns(history, incidents)) {
    const std::optional<ClosedStep> step = history.Recorded(sequence);
    if (!step || !step->finished) continue;
    page["columns"].push_back({{"at", sequence}, {"step", step->step}});
    std::map<size_t, Summary>& column = columns.emplace_back();
    for (const auto& [name, summary] : LayerGradients(*step)) {
      const auto [at, is_new] = positions.try_emplace(name, layers.size());
      if (is_new) layers.push_back(name);
      column[at->second] = summary;
    }
    for (const RankStep& rank : step->ranks) {
      if (ranks.size() == kMaxRanks && !ranks.contains(rank.rank->number)) continue;
      const RankValues values = ValuesOf(rank);
      Json& series = ranks[rank.rank->number];
      series["name"] = absl::StrCat("rank ", rank.rank->number, " on ", rank.rank->host);
      series["points"].push_back(
          {{"at", sequence},
           {"loss", Rounded(values.loss)},
           {"norm", values.nonfinite > 0 ? Json() : Rounded(values.own_norm)}});
    }
    if (!step->overflow()) page["headroom"] = ToJson(Headroom(*step));
  }
  for (auto& [number, series] : ranks) {
    if (!series.is_null()) page["ranks"].push_back(std::move(series));
  }

  const size_t group = (layers.size() + kMaxLayers - 1) / kMaxLayers;
  for (size_t first = 0; first < layers.size(); first += group) {
    const size_t end = std::min(first + group, layers.size());
    Json cells = Json::array();
    for (const std::map<size_t, Summary>& column : columns) {
      Summary merged;
      for (auto at = column.lower_bound(first); at != column.lower_bound(end); ++at)
        merged = Merge(merged, at->second);
      cells.push_back(merged.nonfinite() > 0 ? Json("NaN")
                      : merged.count == 0    ? Json()
                                             : Rounded(merged.norm()));
    }
    page["layers"].push_back(
        {{"name", std::string(layers[first]) +
                      (end - first > 1 ? absl::StrCat(" +", end - first - 1) : "")},
         {"norms", std::move(cells)}});
  }
}

void AddIncidents(History& history, std::vector<Incident> incidents, Json& page) {
  std::stable_sort(incidents.begin(), incidents.end(),
                   [](auto& a, auto& b) { return a.severity > b.severity; });
  page["incidentCount"] = incidents.size();
  incidents.resize(std::min(incidents.size(), kMaxIncidents));
  for (const Incident& incident : incidents) {
    Json tables = Json::array();
    if (page["incidents"].size() < kMaxExplained) {
      for (const Table& table : EvidenceFor(history, incident)) tables.push_back(ToJson(table));
    }
    std::vector<Line> story = LinesOf(incident);
    story.insert(story.end() - 1, {"safe", Safe(incident.safe)});
    Json lines = Json::array();
    for (const auto& [label, text] : story) lines.push_back(Json::array({label, text}));
    page["incidents"].push_back({{"id", incident.id},
                                 {"kind", NameOf(incident.kind)},
                                 {"severity", NameOf(incident.severity)},
                                 {"from", incident.first.sequence},
                                 {"to", incident.last.sequence},
                                 {"firstStep", incident.first.step},
                                 {"lastStep", incident.last.step},
                                 {"open", incident.open},
                                 {"lines", lines},
                                 {"tables", tables}});
  }
}

}  // namespace

std::string RenderPage(History* history, const Archive* others) {
  Json page = {{"verdict", NameOf(Verdict::kNoData)}, {"job", "gradwatch"}};
  for (const char* list : {"curves", "columns", "layers", "ranks", "incidents", "others"})
    page[list] = Json::array();
  if (history != nullptr) {
    const AttemptRow& row = history->row();
    const std::vector<Incident> incidents = history->Incidents();
    page.update({{"job", row.job},
                 {"attempt", row.name},
                 {"steps", row.steps},
                 {"worldSize", row.world_size},
                 {"overflowSteps", row.overflow_steps},
                 {"updated", row.updated},
                 {"curves", Curves(*history)},
                 {"verdict", NameOf(VerdictOf(incidents, row.next_sequence, row.end))}});
    AddColumns(*history, incidents, page);
    AddIncidents(*history, incidents, page);
  }
  for (size_t i = others == nullptr ? 0 : others->attempts().size();
       i-- > 0 && page["others"].size() < kMaxLinks;) {
    const History* other = others->attempts()[i].get();
    if (other != history)
      page["others"].push_back({{"job", other->row().job}, {"attempt", other->row().name}});
  }
  // With no "<" in it, no name can end the script element. The script only ever sets text.
  const std::string data = absl::StrReplaceAll(
      page.dump(-1, ' ', true, Json::error_handler_t::replace), {{"<", "\\u003c"}});
  return absl::StrReplaceAll(kTemplate, {{"{{data}}", data}});
}

}  // namespace gradwatch::daemon

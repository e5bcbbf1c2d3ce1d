#include "daemon/views/columns.h"

#include <algorithm>
#include <functional>
#include <map>
#include <set>
#include <utility>

#include "absl/strings/str_cat.h"
#include "daemon/incidents/wording.h"
#include "daemon/merge/layers.h"
#include "daemon/views/headroom.h"
#include "daemon/views/page_values.h"

namespace gradwatch::daemon {
namespace {

constexpr size_t kMaxLayers = 96;  // More are shown in groups.
constexpr size_t kMaxRanks = 16;
constexpr size_t kMaxLines = 128;  // In one chart.
constexpr size_t kMaxTensorValues = 80'000;

// One recorded step for each part of the stretch: an incident's first, or else one that has the
// sampled kinds.
std::vector<uint64_t> ChooseColumns(History& history, std::span<const Incident> incidents,
                                    Stretch stretch) {
  const uint64_t last = std::min(stretch.last, history.row().next_sequence);
  const uint64_t width = (last - std::min(last, stretch.first)) / stretch.columns + 1;
  std::set<uint64_t> onsets;
  for (const Incident& incident : incidents) onsets.insert(incident.first.sequence);
  const auto worth = [&](uint64_t sequence) {
    return std::tuple(onsets.contains(sequence), sequence % InfoOf(Kind::kUpdate).every == 0,
                      sequence % InfoOf(Kind::kAttentionLogit).every == 0, sequence);
  };
  std::map<uint64_t, uint64_t> chosen;
  for (const uint64_t sequence : history.RecordedSequences()) {
    if (sequence < stretch.first || sequence > last || sequence == history.row().next_sequence)
      continue;
    uint64_t& best = chosen.try_emplace((sequence - stretch.first) / width, sequence).first->second;
    if (worth(sequence) > worth(best)) best = sequence;
  }
  std::vector<uint64_t> columns;
  columns.reserve(chosen.size());
  for (const auto& [part, sequence] : chosen) columns.push_back(sequence);
  return columns;
}

// Every recorded step of the stretch, or as many as can be read in a fraction of a second.
std::vector<uint64_t> ChooseForHeadroom(History& history, std::span<const Incident> incidents,
                                        Stretch stretch) {
  constexpr size_t kMostRows = 1'000'000;
  constexpr size_t kRowsForARecord = 200;  // What it costs to fetch one.
  size_t rows = 1;
  for (const auto& [number, rank] : history.roster().ranks()) {
    rows += kRowsForARecord + rank.catalog.size();
  }
  std::vector<uint64_t> all = history.RecordedSequences();
  std::erase_if(
      all, [&](uint64_t sequence) { return sequence < stretch.first || sequence > stretch.last; });
  if (all.size() * rows <= kMostRows) return all;
  // The steps that the charts have are read anyway, and count towards the limit.
  stretch.columns = kMostRows / rows - std::min(kMostRows / rows, stretch.columns);
  std::vector<uint64_t> some;
  if (stretch.columns > 0) some = ChooseColumns(history, incidents, stretch);
  some.push_back(all.front());
  return some;
}

// The heat map's rows. They come from the catalog, so every answer has the same.
struct Rows {
  std::vector<std::string> names;
  std::map<std::string_view, size_t> of_layer;
  size_t gradients = 0;

  explicit Rows(const Roster& roster) {
    std::vector<std::string_view> layers;
    for (const TensorInfo& tensor : roster.tensors()) {
      if (tensor.kind != Kind::kGrad) continue;
      ++gradients;
      if (of_layer.try_emplace(LayerOf(tensor.name), layers.size()).second)
        layers.push_back(LayerOf(tensor.name));
    }
    const size_t group = std::max<size_t>((layers.size() + kMaxLayers - 1) / kMaxLayers, 1);
    for (auto& [layer, row] : of_layer) row /= group;
    for (size_t first = 0; first < layers.size(); first += group) {
      const size_t more = std::min(group, layers.size() - first) - 1;
      names.push_back(std::string(layers[first]) + (more > 0 ? absl::StrCat(" +", more) : ""));
    }
  }

  std::optional<size_t> Of(const TensorInfo& tensor) const {
    const auto found = of_layer.find(LayerOf(tensor.name));
    return found == of_layer.end() ? std::nullopt : std::optional(found->second);
  }
};

// Each series has a chart, a name, and pairs of a column's position and a value.
class SeriesList {
 public:
  void NextColumn() { ++columns_; }

  void Add(const std::string& chart, const std::string& name, PageJson value,
           size_t limit = kMaxLines) {
    Chart& lines = charts_[chart];
    auto line = lines.find(name);
    if (line == lines.end()) {
      if (lines.size() == limit) return;
      line = lines.emplace(name, all_.size()).first;
      all_.push_back({{"chart", chart}, {"name", name}, {"values", PageJson::array()}});
    }
    PageJson& values = all_[line->second]["values"];
    values.push_back(columns_ - 1);
    values.push_back(std::move(value));
  }

  PageJson Take() { return std::move(all_); }

 private:
  using Chart = std::map<std::string, size_t>;
  std::map<std::string, Chart> charts_;
  PageJson all_ = PageJson::array();
  size_t columns_ = 0;
};

PageJson OrNaN(const Summary& summary, double value) {
  return summary.nonfinite() > 0 ? PageJson("NaN") : Rounded(value);
}

void AddTensors(const ClosedStep& step, const Rows& rows,
                const std::vector<std::optional<size_t>>& row_of, bool each_tensor,
                SeriesList& series) {
  std::map<size_t, Summary> gradients;
  for (const Observation& seen : step.tensors) {
    const TensorInfo& tensor = step.roster->tensors()[seen.tensor];
    const Summary& s = seen.summary;
    const std::optional<size_t> row = row_of[seen.tensor];
    if (tensor.kind == Kind::kAttentionLogit || IsProbeOf(Kind::kAttentionLogit, tensor)) {
      series.Add("attention", tensor.name, Rounded(s.max));
    } else if (tensor.kind == Kind::kActivation) {
      series.Add("activation", tensor.name, OrNaN(s, s.rms()));
    } else if (tensor.kind == Kind::kGrad && row) {
      gradients[*row] = Merge(gradients[*row], s);
      if (each_tensor) series.Add("grad " + rows.names[*row], tensor.name, OrNaN(s, s.norm()));
    } else if (tensor.kind == Kind::kParam && row && each_tensor) {
      series.Add("param " + rows.names[*row], tensor.name, OrNaN(s, s.rms()));
    }
  }
  for (const auto& [row, s] : gradients) series.Add("layer", rows.names[row], OrNaN(s, s.norm()));
  std::map<size_t, UpdateSums> updates;
  for (const auto& [id, sums] : step.updates) {
    if (const std::optional<size_t> row = row_of[id]) updates[*row].Add(sums);
  }
  for (const auto& [row, sums] : updates)
    series.Add("update", rows.names[row], Rounded(sums.relative()));
}

// The first group's rate is among the curves.
void AddRates(const ClosedStep& step, SeriesList& series) {
  if (std::ranges::adjacent_find(step.rates, std::not_equal_to()) == step.rates.end()) return;
  for (size_t group = 0; group < step.rates.size(); ++group) {
    series.Add("rates", absl::StrCat("group ", group), Rounded(step.rates[group]));
  }
}

void AddRanks(const ClosedStep& step, std::set<uint32_t>& shown, SeriesList& series) {
  for (const RankStep& rank : step.ranks) {
    if (shown.size() < kMaxRanks) shown.insert(rank.rank->number);
    if (!shown.contains(rank.rank->number)) continue;
    const RankValues values = ValuesOf(rank);
    const std::string name = absl::StrCat("rank ", rank.rank->number, " on ", rank.rank->host);
    series.Add("rank loss", name, Rounded(values.loss));
    series.Add("rank norm", name,
               values.nonfinite > 0 ? PageJson("NaN") : Rounded(values.own_norm));
  }
}

}  // namespace

void AddColumns(History& history, std::span<const Incident> incidents, Stretch stretch,
                bool with_headroom, PageJson& page) {
  const Rows rows(history.roster());
  std::vector<std::optional<size_t>> row_of;
  for (const TensorInfo& tensor : history.roster().tensors()) row_of.push_back(rows.Of(tensor));
  std::set<uint32_t> ranks;
  for (const Incident& incident : incidents) {
    const std::vector<uint32_t> named = incident.origin.Named().ranks;
    if (!named.empty() && ranks.size() < kMaxRanks) ranks.insert(named.front());
  }
  const std::vector<uint64_t> chosen = ChooseColumns(history, incidents, stretch);
  const size_t every = rows.gradients * chosen.size() * 2 / kMaxTensorValues + 1;
  SeriesList series;
  std::set<uint64_t> to_read(chosen.begin(), chosen.end());
  if (with_headroom) {
    for (const uint64_t each : ChooseForHeadroom(history, incidents, stretch)) to_read.insert(each);
  }
  WorstCases worst(history.roster());
  bool after_good = false;
  for (const uint64_t sequence : to_read) {
    const std::optional<ClosedStep> step = history.Recorded(sequence);
    if (!step || !step->finished) continue;
    if (with_headroom) worst.Add(*step);
    const auto column = std::ranges::lower_bound(chosen, sequence);
    if (column == chosen.end() || *column != sequence) continue;
    page["columns"].push_back({{"at", sequence}, {"step", step->step}});
    series.NextColumn();
    const bool first_bad = std::exchange(after_good, !step->overflow()) && step->overflow();
    const size_t later = chosen.end() - column - 1;
    AddTensors(*step, rows, row_of, later % every == 0 || first_bad, series);
    AddRates(*step, series);
    if (history.row().world_size > 1) AddRanks(*step, ranks, series);
  }
  std::vector<uint32_t> charted;
  for (const auto& [number, rank] : history.roster().ranks()) {
    if (!rank.catalog.empty()) charted.push_back(number);
  }
  if (!charted.empty() && charted.size() < history.ranks().size()) {
    page["notes"].push_back(
        absl::StrCat("The charts of layers and ranks have only ranks ", RankRanges(charted), "."));
  }
  page["layers"] = rows.names;
  page["series"] = series.Take();
  if (with_headroom) page["headroom"] = worst.ToJson();
}

}  // namespace gradwatch::daemon

#include "daemon/views/columns.h"

#include <algorithm>
#include <map>
#include <set>
#include <utility>

#include "absl/strings/str_cat.h"
#include "daemon/incidents/wording.h"
#include "daemon/merge/headroom.h"
#include "daemon/merge/layers.h"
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

// The tensors nearest to the top of `format`, or of their own.
Table Headroom(const ClosedStep& step, std::optional<DType> format) {
  constexpr size_t kRows = 6;
  std::vector<std::pair<double, const Observation*>> shares;
  for (const Observation& seen : step.tensors) {
    const Kind kind = step.roster->tensors()[seen.tensor].kind;
    const bool is_stored = Is(kind, kOfModule) || kind == Kind::kGrad || kind == Kind::kParam ||
                           kind == Kind::kInnerActivation;
    if (!is_stored || !seen.known_dtype || seen.summary.abs_max() == 0) continue;
    Observation moved = seen;
    moved.dtype = format.value_or(seen.dtype);
    shares.emplace_back(ShareOfRange(moved, step.loss_scale.value_or(1)), &seen);
  }
  std::ranges::stable_sort(shares, std::greater(), [](const auto& each) { return each.first; });
  shares.resize(std::min(shares.size(), kRows));
  Table table{
      absl::StrCat("Nearest to the top of ", format ? std::string(NameOf(*format)) : "their format",
                   " at step ", step.step),
      {"tensor", "kind", "format", "abs max", "doublings left", "underflow in fp16"},
      {},
      3};
  for (const auto& [share, seen] : shares) {
    const TensorInfo& tensor = step.roster->tensors()[seen->tensor];
    const Summary& s = seen->summary;
    const double lost =
        static_cast<double>(s.underflow) / static_cast<double>(std::max<int64_t>(s.count, 1));
    table.rows.push_back(
        {{tensor.name, std::string(NameOf(tensor.kind)), std::string(NameOf(seen->dtype)),
          Number(s.abs_max()), Number(-std::log2(share)), Number(100 * lost) + "%"},
         share >= 0.5});
  }
  return table;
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
                PageJson& page) {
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
  std::optional<ClosedStep> last_good;
  for (size_t i = 0; i < chosen.size(); ++i) {
    std::optional<ClosedStep> step = history.Recorded(chosen[i]);
    if (!step || !step->finished) continue;
    page["columns"].push_back({{"at", chosen[i]}, {"step", step->step}});
    series.NextColumn();
    const bool first_bad =
        step->overflow() && last_good && std::cmp_equal(last_good->sequence, chosen[i - 1]);
    AddTensors(*step, rows, row_of, (chosen.size() - 1 - i) % every == 0 || first_bad, series);
    if (history.row().world_size > 1) AddRanks(*step, ranks, series);
    if (!step->overflow()) last_good = std::move(step);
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
  if (!last_good) return;
  page["headroom"]["own"] = ToJson(Headroom(*last_good, std::nullopt));
  for (const DType format : {DType::kFloat16, DType::kFloat8E4M3, DType::kFloat8E5M2}) {
    page["headroom"][std::string(NameOf(format))] = ToJson(Headroom(*last_good, format));
  }
}

}  // namespace gradwatch::daemon

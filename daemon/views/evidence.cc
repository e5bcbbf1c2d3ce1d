#include "daemon/views/evidence.h"

#include <algorithm>
#include <cmath>

#include "absl/strings/str_cat.h"
#include "daemon/incidents/wording.h"
#include "daemon/merge/layers.h"
#include "daemon/store/retention.h"

namespace gradwatch::daemon {
namespace {

constexpr size_t kMaxRows = 16;

std::string Shown(const std::optional<double>& value) { return value ? Number(*value) : "-"; }

// The observations on each side of the origin, on its rank, in execution order.
Table AroundOrigin(const ClosedStep& step, const Origin& origin) {
  constexpr size_t kEachSide = 4;
  const auto named = std::find_if(step.ranks.begin(), step.ranks.end(), [&](const RankStep& rank) {
    return !origin.ranks.empty() && rank.rank->number == origin.ranks.front();
  });
  const auto& [rank, record] = named == step.ranks.end() ? step.ranks.front() : *named;
  std::vector<const Observation*> rows;
  size_t center = SIZE_MAX;
  // The loss is read last, but lies between the passes.
  const auto loss = std::find_if(record.observations.begin(), record.observations.end(),
                                 [catalog = &rank->catalog](const Observation& seen) {
                                   return (*catalog)[seen.tensor].kind == Kind::kLoss;
                                 });
  bool loss_placed = loss == record.observations.end();
  for (const Observation& seen : record.observations) {
    const TensorInfo& tensor = rank->catalog[seen.tensor];
    const bool forward = PassOf(tensor.kind) == Pass::kForward;

    const bool is_origin =
        ModuleOf(tensor.name) == origin.tensor &&
        (origin.phase == Phase::kForward     ? forward
         : origin.phase == Phase::kParameter ? tensor.kind == Kind::kParam
                                             : !forward && tensor.kind != Kind::kParam);
    if (!forward && !std::exchange(loss_placed, true)) {
      if (origin.tensor == "loss") center = rows.size();
      rows.push_back(&*loss);
    }
    if (tensor.kind == Kind::kLoss || !(Is(tensor.kind, kOfModule) || is_origin)) continue;
    if (is_origin && center == SIZE_MAX) center = rows.size();
    rows.push_back(&seen);
  }
  Table table{absl::StrCat("Around the origin on rank ", rank->number, ", in execution order"),
              {"tensor", "kind", "NaN", "Inf", "rms", "abs max"},
              {},
              2};
  if (center == SIZE_MAX) return table;
  for (size_t i = center - std::min(center, kEachSide);
       i < std::min(rows.size(), center + kEachSide + 1); ++i) {
    const TensorInfo& tensor = rank->catalog[rows[i]->tensor];
    const Summary& s = rows[i]->summary;
    table.rows.push_back(
        {{tensor.name, std::string(NameOf(tensor.kind)), absl::StrCat(s.nan),
          absl::StrCat(s.pos_inf + s.neg_inf), s.finite() > 0 ? Number(s.rms()) : "-",
          s.finite() > 0 ? Number(s.abs_max()) : "-"},
         i == center});
  }
  return table;
}

Table Ranks(const ClosedStep& step, const Origin& origin) {
  Table table{absl::StrCat("The ranks at step ", step.step),
              {"rank", "host", "loss", "own gradient norm"},
              {},
              2};
  for (const RankStep& rank : step.ranks) {
    const bool named =
        std::binary_search(origin.ranks.begin(), origin.ranks.end(), rank.rank->number);
    if (table.rows.size() >= (named ? 2 * kMaxRows : kMaxRows)) continue;
    const RankValues values = ValuesOf(rank);
    table.rows.push_back({{absl::StrCat(rank.rank->number), rank.rank->host, Shown(values.loss),
                           values.nonfinite > 0 ? "not finite" : Shown(values.own_norm)},
                          named});
  }
  return table;
}

// Each layer against its own history: the flight record's steps well before the incident.
Table FirstMovers(History& history, const Incident& incident) {
  constexpr uint64_t kLeadSteps = 5;
  constexpr uint64_t kFollowSteps = 30;
  struct Layer {
    std::vector<double> before;
    double usual = 0;
    double bar = 0;
    uint64_t moved_at = UINT64_MAX;
    int64_t step = 0;
    double then = 0;
    double peak = 0;
  };
  std::map<std::string_view, Layer> layers;
  const uint64_t onset = incident.first.sequence;
  for (uint64_t at = onset - std::min(onset, kFlightSteps);
       at <= std::min<uint64_t>(incident.last.sequence, onset + kFollowSteps); ++at) {
    const std::optional<ClosedStep> step = history.Recorded(at);
    if (!step || step->bad_gradient || step->partial) continue;
    for (const auto& [name, summary] : LayerGradients(*step)) {
      Layer& layer = layers[name];
      if (at + kLeadSteps < onset) {
        layer.before.push_back(summary.norm());
        continue;
      }
      if (layer.bar == 0 && !layer.before.empty()) {
        // The baseline is the layer's latest steps, since a norm drifts. The bar is well above the
        // largest norm in those steps.
        const auto latest =
            layer.before.end() - static_cast<ptrdiff_t>(std::min<size_t>(layer.before.size(), 30));
        std::sort(latest, layer.before.end());
        layer.usual = *(latest + (layer.before.end() - latest) / 2);
        layer.bar = std::max(2.5 * layer.usual, 1.5 * layer.before.back());
      }
      layer.peak = std::max(layer.peak, summary.norm());
      if (layer.usual > 0 && summary.norm() > layer.bar && layer.moved_at == UINT64_MAX) {
        layer.moved_at = at;
        layer.step = step->step;
        layer.then = summary.norm() / layer.usual;
      }
    }
  }
  std::vector<std::pair<std::string_view, const Layer*>> moved;
  for (const auto& [name, layer] : layers) {
    if (layer.moved_at != UINT64_MAX) moved.emplace_back(name, &layer);
  }
  std::sort(moved.begin(), moved.end(), [](const auto& a, const auto& b) {
    return std::pair(a.second->moved_at, -a.second->then) <
           std::pair(b.second->moved_at, -b.second->then);
  });
  moved.resize(std::min(moved.size(), kMaxRows / 2));
  Table table{"The layers whose gradients moved first",
              {"layer", "at step", "times usual", "usual norm", "peak norm"}};
  for (const auto& [name, layer] : moved) {
    table.rows.push_back({{std::string(name), absl::StrCat(layer->step), Number(layer->then),
                           Number(layer->usual), Number(layer->peak)},
                          table.rows.empty()});
  }
  return table;
}

// The cells of a tensor that a rule follows, if the step has it.
std::vector<std::string> FollowedCells(const ClosedStep& step, Kind kind, const std::string& name) {
  const auto is_it = [&](uint32_t id) {
    const TensorInfo& tensor = step.roster->tensors()[id];
    return tensor.name == name && (tensor.kind == kind || IsProbeOf(kind, tensor));
  };
  for (const auto& [tensor, sums] : step.updates) {
    if (kind != Kind::kUpdate || step.roster->tensors()[tensor].name != name) continue;
    return {absl::StrCat(step.step - 1), Shown(OfAdam(sums.update_rms())), Number(sums.relative()),
            Shown(OfAdam(sums.surprise_rms()))};
  }
  for (const Observation& seen : step.tensors) {
    if (!is_it(seen.tensor)) continue;
    const Summary& s = seen.summary;
    if (s.nan + s.pos_inf > 0) return {absl::StrCat(step.step), "not finite", "-", "-"};
    return {absl::StrCat(step.step), Number(s.rms()), Number(s.min), Number(s.max)};
  }
  return {};
}

// From some way before a warning's first step, to `end`.
Table OverTime(History& history, const Precursor& warning, uint64_t end) {
  constexpr size_t kMostStepsRead = 120;
  constexpr uint64_t kMostSampled = 10;  // Default intervals are multiples of this.
  const Kind kind = InfoOf(warning.kind).follows;
  Table table{
      absl::StrCat("The ", std::string(NameOf(kind)), " of ", Quoted(warning.origin.tensor)),
      {"step", "rms", "min", "max"},
      {},
      0};
  if (kind == Kind::kUnknown) return table;
  if (kind == Kind::kUpdate) table.columns = {"step", "update", "relative", "surprise"};
  const uint64_t onset = warning.first.sequence;
  std::vector<uint64_t> sequences = history.RecordedSequences();
  std::erase_if(sequences, [&](uint64_t at) { return at + kFlightSteps < onset || at > end; });
  for (uint64_t stride = kMostSampled; sequences.size() > kMostStepsRead; stride *= 2) {
    std::erase_if(sequences, [&](uint64_t at) { return at % stride != 0; });
  }
  std::vector<std::pair<uint64_t, std::vector<std::string>>> found;
  for (const uint64_t at : sequences) {
    const std::optional<ClosedStep> step = history.Recorded(at);
    if (!step) continue;
    std::vector<std::string> cells = FollowedCells(*step, kind, warning.origin.tensor);
    if (!cells.empty()) found.emplace_back(at, std::move(cells));
  }
  const size_t rows = std::min(found.size(), kMaxRows);
  bool marked = false;
  for (size_t row = 0; row < rows; ++row) {
    auto& [at, cells] = found[row * (found.size() - 1) / std::max<size_t>(rows - 1, 1)];
    table.rows.push_back({std::move(cells), at >= onset && !std::exchange(marked, true)});
  }
  return table;
}

Table Notes(const ClosedStep& step, const Origin& origin) {
  Table table{absl::StrCat("The job's notes at step ", step.step), {"rank", "notes"}, {}, 2};
  for (const RankStep& rank : step.ranks) {
    const bool named = std::ranges::binary_search(origin.ranks, rank.rank->number);
    if (rank.record.notes.empty() || table.rows.size() >= (named ? 2 * kMaxRows : kMaxRows))
      continue;
    table.rows.push_back({{absl::StrCat(rank.rank->number), rank.record.notes}, named});
  }
  return table;
}

Table Steps(History& history, const Incident& incident) {
  constexpr uint64_t kBefore = 3;
  constexpr uint64_t kAfter = 5;
  Table table{"The steps around it",
              {"step", "loss", "grad norm", "loss scale", "learning rate", "update"},
              {},
              0};
  const uint64_t onset = incident.first.sequence;
  history.ForEachStep(
      [&](const StepRow& step, Applied applied) {
        table.rows.push_back({{absl::StrCat(step.step), Shown(step.loss), Shown(step.grad_norm),
                               Shown(step.loss_scale), Shown(step.learning_rate),
                               applied == Applied::kYes  ? "applied"
                               : applied == Applied::kNo ? "skipped"
                                                         : "-"},
                              step.sequence == incident.first.sequence});
      },
      onset - std::min(onset, kBefore), onset + kAfter);
  return table;
}

}  // namespace

std::vector<std::pair<std::string_view, Summary>> LayerGradients(const ClosedStep& step) {
  std::vector<std::pair<std::string_view, Summary>> layers;
  std::map<std::string_view, size_t> positions;
  for (const Observation& seen : step.tensors) {
    const TensorInfo& tensor = step.roster->tensors()[seen.tensor];
    if (tensor.kind != Kind::kGrad) continue;
    const auto [at, is_new] = positions.try_emplace(LayerOf(tensor.name), layers.size());
    if (is_new) layers.emplace_back(at->first, Summary{});
    layers[at->second].second = Merge(layers[at->second].second, seen.summary);
  }
  return layers;
}

RankValues ValuesOf(const RankStep& step) {
  RankValues values;
  for (const Observation& seen : step.record.observations) {
    const Summary& s = seen.summary;
    const Kind kind = step.rank->catalog[seen.tensor].kind;
    if (kind == Kind::kLoss) {
      values.loss = s.nan > 0       ? std::nan("")
                    : s.pos_inf > 0 ? INFINITY
                    : s.neg_inf > 0 ? -INFINITY
                                    : s.mean;
    } else if (kind == Kind::kLocalGrad) {
      values.own_norm = std::hypot(values.own_norm.value_or(0), s.norm());
      values.nonfinite += s.nonfinite();
    }
  }
  return values;
}

std::vector<Table> EvidenceFor(History& history, const Incident& incident) {
  const IncidentKindInfo& kind = InfoOf(incident.kind);
  const Origin origin = incident.origin.Named();
  History& sample = history.Sample(origin.ranks);
  const std::optional<ClosedStep> step =
      sample.Recorded(incident.first.sequence - (kind.family == Family::kHalt ? 1 : 0));
  const auto of_sample = [&](Table table) {
    const uint32_t world_size = history.row().world_size;
    if (&sample != &history) {
      absl::StrAppend(&table.title, ", on ", sample.nodes(), " of ", history.nodes(), " nodes");
    } else if (step && step->ranks.size() < world_size) {
      absl::StrAppend(&table.title, ", on ", step->ranks.size(), " of ", world_size, " ranks");
    }
    return table;
  };
  std::vector<Table> tables;
  if (step && kind.shows_neighbours) tables.push_back(AroundOrigin(*step, origin));
  if (kind.family == Family::kInstability) {
    tables.push_back(of_sample(FirstMovers(sample, incident)));
  }
  std::vector<Precursor> followed = incident.precursors;
  followed.push_back({incident.id, incident.kind, incident.first, origin});
  for (const Precursor& each : followed) {
    const uint64_t end = std::max(incident.raised.sequence, incident.first.sequence + 1);
    tables.push_back(of_sample(OverTime(sample, each, end)));
  }
  if (step && step->ranks.size() > 1) tables.push_back(of_sample(Ranks(*step, origin)));
  if (step) tables.push_back(of_sample(Notes(*step, origin)));
  tables.push_back(Steps(sample, incident));
  std::erase_if(tables, [](const Table& table) { return table.rows.empty(); });
  return tables;
}

}  // namespace gradwatch::daemon

#include <algorithm>
#include <map>
#include <set>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_split.h"
#include "base/names.h"
#include "base/status.h"
#include "daemon/cli/commands.h"
#include "daemon/cli/selection.h"
#include "daemon/cli/terminal.h"
#include "daemon/incidents/wording.h"
#include "daemon/rules/settings.h"

namespace gradwatch::daemon {
namespace {

// A part of a dotted name.
struct Branch {
  std::string name;
  Summary summary;  // Of its own tensor if it has one, and else of all below it.
  bool has_own = false;
  bool silent = false;
  std::vector<Branch> children;

  // `seen` is null for a tensor that did not report.
  void Add(const std::string& dotted, const Summary* seen) {
    Branch* branch = this;
    for (const absl::string_view part : absl::StrSplit(dotted, '.')) {
      if (seen != nullptr && !branch->has_own) branch->summary = Merge(branch->summary, *seen);
      auto& siblings = branch->children;
      const auto found =
          std::find_if(siblings.rbegin(), siblings.rend(), [&](auto& b) { return b.name == part; });
      branch =
          found != siblings.rend() ? &*found : &siblings.emplace_back(Branch{std::string(part)});
    }
    branch->has_own = true;
    branch->silent = seen == nullptr;
    branch->summary = seen == nullptr ? Summary{} : *seen;
  }
};

bool Before(const Branch& a, const Branch& b, const std::string& sort) {
  const Summary& x = a.summary;
  const Summary& y = b.summary;
  if (sort == "name") return a.name < b.name;
  if (sort == "nonfinite") return x.nonfinite() > y.nonfinite();
  if (sort == "norm") return x.norm() > y.norm();
  if (sort == "rms") return x.rms() > y.rms();
  return sort == "abs_max" && x.abs_max() > y.abs_max();
}

void AddRows(Branch& parent, size_t level, const ShowOptions& options, Table& table) {
  std::stable_sort(parent.children.begin(), parent.children.end(),
                   [&](const Branch& a, const Branch& b) { return Before(a, b, options.sort); });
  for (Branch& child : parent.children) {
    // A branch with one child is written on one line with it.
    Branch* branch = &child;
    std::string name = branch->name;
    size_t depth = level + 1;
    for (; !branch->has_own && branch->children.size() == 1 && depth != options.depth; ++depth) {
      branch = &branch->children.front();
      absl::StrAppend(&name, ".", branch->name);
    }
    const Summary& s = branch->summary;
    const auto finite = [&](double value) { return s.finite() > 0 ? Number(value) : "-"; };
    const auto share = [&](int64_t part) {
      return s.count > 0
                 ? Number(100.0 * static_cast<double>(part) / static_cast<double>(s.count)) + "%"
                 : "-";
    };
    name.insert(0, 2 * level, ' ');
    table.rows.push_back(
        {{name, branch->silent ? "absent" : absl::StrCat(s.count), finite(s.norm()),
          finite(s.rms()), finite(s.mean), finite(s.std), finite(s.abs_max()), share(s.near_zero),
          absl::StrCat(s.nan), absl::StrCat(s.pos_inf + s.neg_inf)},
         s.nonfinite() > 0});
    if (depth != options.depth) AddRows(*branch, depth, options, table);
  }
}

// The last recorded step with the number `options.step`; with no number, the last step that has
// this kind.
absl::StatusOr<ClosedStep> FindStep(History& history, const ShowOptions& options, Kind kind) {
  std::vector<uint64_t> sequences = history.RecordedSequences();
  const uint64_t later = PassOf(kind) == Pass::kAfterVote ? 1 : 0;
  if (options.step) {
    std::vector<uint64_t> candidates;
    std::optional<int64_t> nearest;
    const auto consider = [&](uint64_t sequence, int64_t step) {
      if (!std::binary_search(sequences.begin(), sequences.end(), sequence + later)) return;
      if (step == *options.step) candidates.push_back(sequence + later);
      const auto distance = [&](int64_t to) {
        return std::fabs(static_cast<double>(to) - static_cast<double>(*options.step));
      };
      if (!nearest || distance(step) < distance(*nearest)) nearest = step;
    };
    StepRow last;
    history.ForEachStep([&](const StepRow& step, Applied) {
      consider(step.sequence, step.step);
      last = step;
    });
    consider(last.sequence + 1, last.step + 1);  // A step that the process did not finish.
    if (candidates.empty()) {
      return absl::NotFoundError(
          absl::StrCat("no tensors are kept for step ", *options.step,
                       nearest ? absl::StrCat("; the nearest is ", *nearest) : ""));
    }
    sequences = std::move(candidates);
  }
  for (auto sequence = sequences.rbegin(); sequence != sequences.rend(); ++sequence) {
    std::optional<ClosedStep> step = history.Recorded(*sequence);
    if (step && step->Has(kind)) return *std::move(step);
  }
  return absl::NotFoundError(
      absl::StrCat("no ", options.kind, " was observed", options.step ? " at that step" : ""));
}

using Named = std::vector<std::pair<const TensorInfo*, const Summary*>>;

absl::StatusOr<Named> TensorsOf(const ClosedStep& step, const std::optional<uint32_t>& only) {
  Named tensors;
  std::set<const TensorInfo*> listed;
  const auto add = [&](uint32_t id, const Summary* summary) {
    const TensorInfo* tensor = &step.roster->tensors()[id];
    if (listed.insert(tensor).second) tensors.emplace_back(tensor, summary);
  };
  if (!only) {
    for (const Observation& seen : step.tensors) add(seen.tensor, &seen.summary);
  }
  std::vector<uint32_t> numbers;
  for (const auto& [rank, record] : step.ranks) {
    numbers.push_back(rank->number);
    if (only && *only != rank->number) continue;
    for (const Observation& seen : record.observations)
      add(rank->places[seen.tensor].tensor, &seen.summary);
    for (const uint32_t id : record.absent) add(rank->places[id].tensor, nullptr);
  }
  if (!only || std::count(numbers.begin(), numbers.end(), *only) > 0) return tensors;
  return absl::NotFoundError(
      absl::StrCat("this step has no record of rank ", *only, ", only of ", RankList(numbers)));
}

// The globs that the user gave, and which of them have matched.
class Filter {
 public:
  explicit Filter(const std::vector<std::string>& globs)
      : globs_(globs), unmatched_(globs.begin(), globs.end()) {}

  bool Wants(const std::string& name) {
    names_.insert(name);
    bool wanted = globs_.empty();
    for (const std::string& glob : globs_) {
      if (!IsUnder(name, glob)) continue;
      wanted = true;
      unmatched_.erase(glob);
    }
    return wanted;
  }

  absl::Status status() const {
    if (unmatched_.empty()) return absl::OkStatus();
    return absl::NotFoundError(NoSuch("tensor", *unmatched_.begin(), names_));
  }

 private:
  const std::vector<std::string>& globs_;
  std::set<std::string> unmatched_;
  std::set<std::string_view> names_;
};

// A flat list, since updates do not add up to anything for a module.
void AddUpdateRows(const ClosedStep& step, const ShowOptions& options, Filter& filter,
                   Table& table) {
  std::vector<std::pair<const std::string*, UpdateSums>> updates;
  const auto add = [&](const TensorInfo& tensor, const UpdateSums& sums) {
    if (filter.Wants(tensor.name)) updates.emplace_back(&tensor.name, sums);
  };
  if (!options.rank) {
    for (const auto& [id, sums] : step.updates) add(step.roster->tensors()[id], sums);
  }
  for (const auto& [rank, record] : step.ranks) {
    if (options.rank != rank->number) continue;
    for (const auto& [id, sums] : record.updates) add(rank->catalog[id], sums);
  }
  const auto size = [](const UpdateSums& sums) {
    return std::isfinite(sums.relative()) ? sums.relative() : INFINITY;
  };
  std::ranges::stable_sort(updates, [&](const auto& a, const auto& b) {
    if (options.sort == "name") return *a.first < *b.first;
    return options.sort != "order" && size(a.second) > size(b.second);
  });
  table.columns = {"name", "count", "update", "relative", "surprise"};
  for (const auto& [name, sums] : updates) {
    const auto of_adam = [](double value) { return std::isnan(value) ? "-" : Number(value); };
    table.rows.push_back({{*name, absl::StrCat(sums.count), of_adam(sums.update_rms()),
                           Number(sums.relative()), of_adam(sums.surprise_rms())},
                          !std::isfinite(sums.relative())});
  }
}

}  // namespace

absl::Status Show(const Selection& selection, const ShowOptions& options) {
  const absl::StatusOr<Selected> selected = Select(selection);
  GW_RETURN_IF_ERROR(selected.status());
  GW_RETURN_IF_ERROR(selected->Latest().status());
  History& history = **selected->Latest();
  const Kind kind = FromName<Kind>(kKindNames, options.kind).value_or(Kind::kGrad);
  const absl::StatusOr<ClosedStep> step = FindStep(history, options, kind);
  GW_RETURN_IF_ERROR(step.status());
  const absl::StatusOr<Named> tensors = TensorsOf(*step, options.rank);
  GW_RETURN_IF_ERROR(tensors.status());

  const uint32_t world_size = history.row().world_size;
  std::vector<uint32_t> ranks;
  for (const RankStep& each : step->ranks) ranks.push_back(each.rank->number);
  Table table{
      absl::StrCat(options.kind, " at step ",
                   PassOf(kind) == Pass::kAfterVote ? history.StepBefore(*step) : step->step,
                   options.rank                       ? absl::StrCat(" on rank ", *options.rank)
                   : step->ranks.size() >= world_size ? ", all ranks together"
                                                      : ", from " + Coverage(ranks, world_size)),
      {"name", "count", "norm", "rms", "mean", "std", "abs max", "near zero", "NaN", "Inf"}};
  Filter filter(options.globs);
  if (kind == Kind::kUpdate) {
    AddUpdateRows(*step, options, filter, table);
  } else {
    Branch root;
    for (const auto& [tensor, summary] : *tensors) {
      if (tensor->kind == kind && filter.Wants(tensor->name)) root.Add(tensor->name, summary);
    }
    AddRows(root, 0, options, table);
  }
  GW_RETURN_IF_ERROR(filter.status());
  const Terminal terminal(stdout);
  terminal.PrintVerdict(history, history.Incidents());
  terminal.PrintTable(table);
  return selected->Finish();
}

}  // namespace gradwatch::daemon

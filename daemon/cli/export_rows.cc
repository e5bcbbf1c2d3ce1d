#include "daemon/cli/export_rows.h"

#include <algorithm>
#include <cmath>
#include <map>

#include "base/names.h"
#include "daemon/incidents/verdict.h"
#include "daemon/store/user_values.h"

namespace gradwatch::daemon {
namespace {

using Write = ExportTable::Write;

bool InRange(int64_t step, const ExportOptions& options) {
  return step >= options.from_step && step <= options.to_step;
}

bool IsWanted(const TensorInfo& tensor, const ExportOptions& options) {
  return PassOf(tensor.kind) != Pass::kAside &&
         (options.kind.empty() || options.kind == NameOf(tensor.kind)) &&
         (options.globs.empty() || std::ranges::any_of(options.globs, [&](const std::string& glob) {
            return IsUnder(tensor.name, glob);
          }));
}

// The first step of the run of steps that `step` is summarized with.
int64_t RunOf(int64_t step, const ExportOptions& options) {
  const int64_t length = options.summary_steps;
  const int64_t start = options.from_step == INT64_MIN ? 0 : options.from_step % length;
  return step - ((step - start) % length + length) % length;
}

void Steps(History& history, const ExportOptions& options, const Write& write) {
  const AttemptRow& row = history.row();
  const std::string_view verdict = NameOf(history.verdict());
  history.ForEachStep([&](const StepRow& step, Applied applied) {
    if (!InRange(step.step, options)) return;
    write({row.job, row.name, step.step, CellOf(step.loss), CellOf(step.grad_norm), step.overflow(),
           applied == Applied::kUnknown ? Cell() : Cell(applied == Applied::kYes),
           CellOf(step.loss_scale), CellOf(step.learning_rate), step.partial, step.time, verdict});
  });
}

void Attempts(History& history, const ExportOptions& /*options*/, const Write& write) {
  const AttemptRow& row = history.row();
  std::optional<int64_t> last;
  history.ForEachStep([&](const StepRow& step, Applied) { last = step.step; },
                      row.next_sequence - std::min<uint64_t>(row.next_sequence, 2));
  const SafeStep safe = history.Safe().value_or(SafeStep{last});
  write(
      {row.job, row.name, last ? Cell(*last) : Cell(), static_cast<int64_t>(row.steps),
       int64_t{row.world_size}, row.started, NameOf(history.verdict()),
       safe.step ? Cell(*safe.step) : Cell(),
       !safe.step ? Cell() : Cell(std::string_view(safe.attempt.empty() ? row.name : safe.attempt)),
       row.owner.empty() ? Cell() : Cell(std::string_view(row.owner))});
}

void Scalars(History& history, const ExportOptions& options, const Write& write) {
  UserValues values(history);
  history.ForEachStep([&](const StepRow& step, Applied) {
    if (!InRange(step.step, options)) return;
    const auto emit = [&](const Cell& rank, const UserValues::Scalars& scalars) {
      for (const auto& [name, value] : scalars) {
        const auto names_it = [&known = name](const std::string& glob) {
          return glob == known || MatchesGlob(glob, known);
        };
        if (!options.globs.empty() && std::ranges::none_of(options.globs, names_it)) continue;
        write({history.row().job, history.row().name, step.step, rank, name, value});
      }
    };
    if (!options.per_rank) return emit(Cell(), values.ScalarsAt(step.sequence));
    for (const auto& [rank, scalars] : values.ScalarsByRank(step.sequence)) {
      if (options.rank.value_or(rank) == rank) emit(int64_t{rank}, scalars);
    }
  });
}

void NoteRows(History& history, const ExportOptions& options, const Write& write) {
  UserValues values(history);
  history.ForEachStep([&](const StepRow& step, Applied) {
    if (!InRange(step.step, options)) return;
    for (const auto& [rank, text] : values.NotesAt(step.sequence)) {
      if (options.rank.value_or(rank) != rank) continue;
      write({history.row().job, history.row().name, step.step, int64_t{rank}, text});
    }
  });
}

void StepSummaries(History& history, const ExportOptions& options, const Write& write) {
  struct Run {
    int64_t first = 0;
    int64_t last = 0;
    int64_t steps = 0;
    int64_t overflows = 0;
    Summary loss;
    Summary norm;
  } run;
  const auto add = [](Summary& total, std::optional<double> x) {
    if (x && std::isfinite(*x))
      total = Merge(total, {.count = 1, .mean = *x, .min = *x, .max = *x});
  };
  const auto flush = [&] {
    const auto of = [](const Summary& total, double value) {
      return total.count > 0 ? Cell(value) : Cell();
    };
    if (run.steps == 0) return;
    write({history.row().job, history.row().name, run.first, run.last, run.steps, run.overflows,
           of(run.loss, run.loss.mean), of(run.loss, run.loss.min), of(run.loss, run.loss.max),
           of(run.norm, run.norm.mean), of(run.norm, run.norm.std), of(run.norm, run.norm.max)});
  };
  history.ForEachStep([&](const StepRow& step, Applied) {
    if (!InRange(step.step, options)) return;
    if (run.steps == 0 || RunOf(step.step, options) != RunOf(run.first, options)) {
      flush();
      run = {.first = step.step};
    }
    run.last = step.step;
    ++run.steps;
    run.overflows += step.overflow() ? 1 : 0;
    add(run.loss, step.loss);
    add(run.norm, step.grad_norm);
  });
  flush();
}

// Calls visit(step, number), where number(kind) is the step that a tensor of that kind belongs to.
template <class Visit>
void ForEachRecorded(History& history, Visit visit) {
  for (const uint64_t sequence : history.RecordedSequences()) {
    const std::optional<ClosedStep> step = history.Recorded(sequence);
    if (!step) continue;
    const int64_t before = history.StepBefore(*step);
    visit(*step, [&](Kind kind) { return PassOf(kind) == Pass::kAfterVote ? before : step->step; });
  }
}

void Tensors(History& history, const ExportOptions& options, const Write& write) {
  struct Entry {
    int64_t step;
    Cell rank;
    const TensorInfo* tensor;
    Observation seen;
  };
  const auto emit = [&](const Entry& entry) {
    const auto index = [&](int64_t i) {
      return i == kNoIndex || options.summary_steps > 0 ? Cell() : Cell(i);
    };
    const Summary& s = entry.seen.summary;
    write({history.row().job,
           history.row().name,
           entry.step,
           entry.rank,
           NameOf(entry.tensor->kind),
           entry.tensor->name,
           entry.seen.known_dtype ? NameOf(entry.seen.dtype) : "unknown",
           s.count,
           s.nan,
           s.pos_inf,
           s.neg_inf,
           s.zeros,
           s.near_zero,
           s.underflow,
           s.norm(),
           s.rms(),
           s.mean,
           s.abs_mean,
           s.std,
           s.min,
           s.max,
           s.abs_min,
           s.abs_max(),
           index(s.abs_argmin),
           index(s.abs_argmax),
           index(s.first_nonfinite),
           index(s.fingerprint)});
  };
  // A summary pools a tensor's elements over the steps of a run.
  std::map<const TensorInfo*, Entry> pooled;
  const auto add = [&](Entry entry) {
    if (!InRange(entry.step, options) || !IsWanted(*entry.tensor, options)) return;
    if (options.summary_steps == 0) return emit(entry);
    entry.step = RunOf(entry.step, options);
    const auto [held, is_new] = pooled.try_emplace(entry.tensor, entry);
    if (is_new) return;
    if (held->second.step == entry.step) {
      held->second.seen.summary = Merge(held->second.seen.summary, entry.seen.summary);
    } else {
      emit(std::exchange(held->second, entry));
    }
  };
  ForEachRecorded(history, [&](const ClosedStep& step, const auto& number) {
    // The ranks' own gradients mean nothing when merged.
    const auto per_rank = [&](Kind kind) { return options.per_rank || Is(kind, kPerRank); };
    for (const Observation& seen : step.tensors) {
      const TensorInfo& tensor = step.roster->tensors()[seen.tensor];
      if (!per_rank(tensor.kind)) add({number(tensor.kind), Cell(), &tensor, seen});
    }
    for (const auto& [rank, record] : step.ranks) {
      if (options.rank && options.rank != rank->number) continue;
      for (const Observation& seen : record.observations) {
        const TensorInfo& tensor = rank->catalog[seen.tensor];
        if (per_rank(tensor.kind)) add({number(tensor.kind), int64_t{rank->number}, &tensor, seen});
      }
    }
  });
  for (const auto& [tensor, entry] : pooled) emit(entry);
}

void Histograms(History& history, const ExportOptions& options, const Write& write) {
  ForEachRecorded(history, [&](const ClosedStep& step, const auto& number) {
    for (const auto& [id, counts] : MergeHistograms(step)) {
      const TensorInfo& tensor = step.roster->tensors()[id];
      if (!InRange(number(tensor.kind), options) || !IsWanted(tensor, options)) continue;
      for (const auto& [exponent, count] : counts) {
        write({history.row().job, history.row().name, number(tensor.kind), NameOf(tensor.kind),
               tensor.name, int64_t{exponent}, static_cast<int64_t>(count)});
      }
    }
  });
}

void Updates(History& history, const ExportOptions& options, const Write& write) {
  ForEachRecorded(history, [&](const ClosedStep& step, const auto& number) {
    if (!InRange(number(Kind::kUpdate), options)) return;
    for (const auto& [id, sums] : step.updates) {
      if (!IsWanted(step.roster->tensors()[id], options)) continue;
      write({history.row().job, history.row().name, number(Kind::kUpdate),
             step.roster->tensors()[id].name, sums.count, CellOf(OfAdam(sums.update_rms())),
             sums.relative(), CellOf(OfAdam(sums.surprise_rms()))});
    }
  });
}

}  // namespace

ExportTable TableFor(const ExportOptions& options) {
  if (options.attempts) {
    return {{"job", "attempt", "step", "steps", "ranks", "started", "verdict", "safe_step",
             "safe_attempt", "owner"},
            Attempts};
  }
  if (options.scalars) return {{"job", "attempt", "step", "rank", "name", "value"}, Scalars};
  if (options.notes) return {{"job", "attempt", "step", "rank", "notes"}, NoteRows};
  if (options.histograms)
    return {{"job", "attempt", "step", "kind", "tensor", "exponent", "count"}, Histograms};
  if (options.updates) {
    return {{"job", "attempt", "step", "tensor", "count", "update", "relative", "surprise"},
            Updates};
  }
  if (options.tensors) {
    return {{"job",        "attempt",         "step",       "rank",
             "kind",       "tensor",          "dtype",      "count",
             "nan",        "pos_inf",         "neg_inf",    "zeros",
             "near_zero",  "underflow",       "norm",       "rms",
             "mean",       "abs_mean",        "std",        "min",
             "max",        "abs_min",         "abs_max",    "abs_argmin",
             "abs_argmax", "first_nonfinite", "fingerprint"},
            Tensors};
  }
  if (options.summary_steps > 0) {
    return {{"job", "attempt", "step", "last_step", "steps", "overflow_steps", "loss_mean",
             "loss_min", "loss_max", "grad_norm_mean", "grad_norm_std", "grad_norm_max"},
            StepSummaries};
  }
  return {{"job", "attempt", "step", "loss", "grad_norm", "overflow", "applied", "loss_scale",
           "learning_rate", "partial", "time", "verdict"},
          Steps};
}

}  // namespace gradwatch::daemon

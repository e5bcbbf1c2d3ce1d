#include "daemon/cli/commands.h"
#include "daemon/cli/output.h"
#include "daemon/cli/selection.h"
#include "daemon/cli/table_writer.h"
#include "kernels/status.h"

namespace gradwatch::daemon {
namespace {

using Format = TableWriter::Format;

void ExportSteps(const Selected& selected, std::FILE* file, Format format) {
  TableWriter table(file, format,
                    {"job", "attempt", "step", "loss", "grad_norm", "overflow", "applied",
                     "loss_scale", "learning_rate", "partial", "time"});
  for (History* history : selected.attempts) {
    history->ForEachStep([&](const StepRow& step, Applied applied) {
      table.Write({history->row().job, history->row().name, step.step, CellOf(step.loss),
                   CellOf(step.grad_norm), step.overflow(),
                   applied == Applied::kUnknown ? Cell() : Cell(applied == Applied::kYes),
                   CellOf(step.loss_scale), CellOf(step.learning_rate), step.partial, step.time});
    });
  }
}

// Whether the ranks' observations of this kind mean nothing when merged.
bool StaysPerRank(Kind kind) { return kind == Kind::kLocalGrad; }

void ExportTensors(const Selected& selected, bool per_rank, std::FILE* file, Format format) {
  TableWriter table(file, format,
                    {"job",       "attempt",   "step",       "rank",       "kind",
                     "tensor",    "dtype",     "count",      "nan",        "pos_inf",
                     "neg_inf",   "zeros",     "near_zero",  "underflow",  "norm",
                     "rms",       "mean",      "abs_mean",   "std",        "min",
                     "max",       "abs_min",   "abs_max",    "abs_argmin", "abs_argmax",
                     "first_nonfinite", "fingerprint"});
  const auto index = [](int64_t value) { return value == kNoIndex ? Cell() : Cell(value); };
  for (History* history : selected.attempts) {
    for (const uint64_t sequence : history->RecordedSequences()) {
      const std::optional<ClosedStep> step = history->Recorded(sequence);
      if (!step) continue;
      const int64_t before = history->StepBefore(*step);
      const auto write = [&](const Cell& rank, const TensorInfo& tensor, const Observation& seen) {
        const Summary& s = seen.summary;
        table.Write({history->row().job, history->row().name,
                     tensor.kind == Kind::kClippedGrad ? before : step->step, rank, NameOf(tensor.kind),
                     tensor.name, NameOf(seen.dtype), s.count, s.nan, s.pos_inf, s.neg_inf, s.zeros,
                     s.near_zero, s.underflow, s.norm(), s.rms(), s.mean, s.abs_mean, s.std, s.min,
                     s.max, s.abs_min, s.abs_max(), index(s.abs_argmin), index(s.abs_argmax),
                     index(s.first_nonfinite), int64_t{s.fingerprint}});
      };
      for (const Observation& observation : step->tensors) {
        const TensorInfo& tensor = step->roster->tensors()[observation.tensor];
        if (!per_rank && !StaysPerRank(tensor.kind)) write(Cell(), tensor, observation);
      }
      for (const auto& [rank, record] : step->ranks) {
        for (const Observation& observation : record.observations) {
          const TensorInfo& tensor = rank->table[observation.tensor];
          if (per_rank || StaysPerRank(tensor.kind)) write(int64_t{rank->number}, tensor, observation);
        }
      }
    }
  }
}

void ExportHistograms(const Selected& selected, std::FILE* file, Format format) {
  TableWriter table(file, format, {"job", "attempt", "step", "kind", "tensor", "exponent", "count"});
  for (History* history : selected.attempts) {
    for (const uint64_t sequence : history->RecordedSequences()) {
      const std::optional<ClosedStep> step = history->Recorded(sequence);
      if (!step) continue;
      const int64_t before = history->StepBefore(*step);
      for (const auto& [id, counts] : MergeHistograms(*step)) {
        const TensorInfo& tensor = step->roster->tensors()[id];
        for (const auto& [exponent, count] : counts) {
          table.Write({history->row().job, history->row().name,
                       tensor.kind == Kind::kClippedGrad ? before : step->step, NameOf(tensor.kind),
                       tensor.name, int64_t{exponent}, static_cast<int64_t>(count)});
        }
      }
    }
  }
}

}  // namespace

absl::Status Export(const Selection& selection, const ExportOptions& options) {
  const absl::StatusOr<Selected> selected = Select(selection);
  if (!selected.ok()) return selected.status();
  const Format format = options.format == "csv" ? Format::kCsv : Format::kJsonLines;
  GW_RETURN_IF_ERROR(WithOutput(options.output, [&](std::FILE* file) {
    if (options.histograms) {
      ExportHistograms(*selected, file, format);
    } else if (options.tensors) {
      ExportTensors(*selected, options.per_rank, file, format);
    } else {
      ExportSteps(*selected, file, format);
    }
  }));
  return selected->archive->TakeStatus();
}

}  // namespace gradwatch::daemon

#include <filesystem>
#include <set>

#include "absl/strings/ascii.h"
#include "absl/strings/str_cat.h"
#include "base/log.h"
#include "base/names.h"
#include "base/status.h"
#include "daemon/cli/commands.h"
#include "daemon/cli/event_file.h"
#include "daemon/cli/export_rows.h"
#include "daemon/cli/output.h"
#include "daemon/cli/selection.h"
#include "daemon/incidents/wording.h"

namespace gradwatch::daemon {
namespace {

// A user's name as one plain part of a path.
std::string FolderName(std::string name) {
  name.resize(std::min<size_t>(name.size(), 100));
  for (char& c : name) c = absl::ascii_isalnum(c) || c == '-' ? c : '_';
  return name;
}

// Each number of a row becomes a scalar, tagged with the row's kind, tensor and rank if it has
// them.
void AddScalars(const std::vector<std::string>& columns, const std::vector<Cell>& cells,
                double time, EventFile& events) {
  static const std::set<std::string_view> left_out = {"step",    "rank",  "time",
                                                      "partial", "count", "fingerprint"};
  std::string prefix;
  std::string suffix;
  for (size_t i = 0; i < columns.size(); ++i) {
    const auto* integer = std::get_if<int64_t>(&cells[i]);
    if (columns[i] == "kind" || columns[i] == "tensor" || columns[i] == "name")
      prefix.append(std::get<std::string_view>(cells[i])) += '/';
    if (columns[i] == "rank" && integer != nullptr) suffix = absl::StrCat("/rank", *integer);
    if (columns[i] == "time") time = std::get<double>(cells[i]);
    if (left_out.contains(columns[i])) continue;
    std::visit(
        [&]<class T>(const T& value) {
          if constexpr (std::is_arithmetic_v<T>)
            events.Add(absl::StrCat(prefix, columns[i], suffix), static_cast<double>(value));
        },
        cells[i]);
  }
  events.EndStep(std::get<int64_t>(cells[2]), time);
}

// One attempt goes into the folder itself, and several into a subfolder each.
absl::Status ExportEvents(const Selected& selected, const ExportOptions& options) {
  if (options.output.empty())
    return absl::InvalidArgumentError("--format tensorboard needs -o DIR");
  if (options.histograms || options.attempts || options.notes)
    return absl::InvalidArgumentError(
        "--histograms, --attempts and --notes are exported as csv or jsonl");
  std::vector<ExportOptions> parts = {options};
  if (options.tensors) parts.insert(parts.begin(), options)->tensors = false;
  for (History* history : selected.attempts) {
    std::filesystem::path folder = options.output;
    if (selected.attempts.size() > 1)
      folder = folder / FolderName(history->row().job) / FolderName(history->row().name);
    std::error_code error;
    create_directories(folder, error);
    if (error)
      return absl::UnavailableError(
          absl::StrCat("cannot make ", folder.string(), ": ", error.message()));
    const double started = history->row().started;
    const std::string name =
        absl::StrCat("events.out.tfevents.", static_cast<int64_t>(started), ".gradwatch");
    GW_RETURN_IF_ERROR(WithOutput(folder / name, [&](std::FILE* file) {
      EventFile events(file);
      for (const ExportOptions& part : parts) {
        const ExportTable table = TableFor(part);
        table.rows(*history, part,
                   [&](const auto& cells) { AddScalars(table.columns, cells, started, events); });
      }
    }));
  }
  return absl::OkStatus();
}

// Refuses a filter that matches nothing, since an empty table would look like an answer.
absl::Status CheckFilters(const Selected& selected, const ExportOptions& options) {
  if (options.notes && !options.globs.empty()) {
    return absl::InvalidArgumentError("--notes takes no names");
  }
  if (options.globs.empty() && !options.rank) return absl::OkStatus();
  std::set<std::string_view> names;
  bool has_rank = !options.rank;
  for (History* history : selected.attempts) {
    for (const TensorInfo& tensor : history->roster().tensors()) {
      if ((tensor.kind == Kind::kScalar) == options.scalars) names.insert(tensor.name);
    }
    has_rank = has_rank || history->roster().ranks().contains(options.rank.value_or(0));
  }
  for (const std::string& glob : options.globs) {
    if (std::ranges::none_of(names, [&](std::string_view name) {
          return name == glob || IsUnder(std::string(name), glob);
        })) {
      return absl::NotFoundError(NoSuch(options.scalars ? "scalar" : "tensor", glob, names));
    }
  }
  return has_rank
             ? absl::OkStatus()
             : absl::NotFoundError(absl::StrCat("the data has no rank ", options.rank.value_or(0)));
}

absl::Status ExportText(const Selected& selected, const ExportOptions& options) {
  using Format = TableWriter::Format;
  const ExportTable table = TableFor(options);
  return WithOutput(options.output, [&](std::FILE* file) {
    TableWriter writer(file, options.format == "csv" ? Format::kCsv : Format::kJsonLines,
                       table.columns);
    for (History* history : selected.attempts) {
      table.rows(*history, options, [&](const auto& cells) { writer.Write(cells); });
    }
  });
}

}  // namespace

absl::Status Export(const Selection& selection, ExportOptions options) {
  // A filter on tensors asks for tensors.
  options.per_rank |= options.rank.has_value();
  options.tensors |= !options.histograms && !options.updates && !options.scalars &&
                     !options.notes &&
                     (options.per_rank || !options.kind.empty() || !options.globs.empty());
  const absl::StatusOr<Selected> selected = Select(selection);
  GW_RETURN_IF_ERROR(selected.status());
  GW_RETURN_IF_ERROR(CheckFilters(*selected, options));
  GW_RETURN_IF_ERROR(options.format == "tensorboard" ? ExportEvents(*selected, options)
                                                     : ExportText(*selected, options));
  for (History* history : selected->attempts) {
    const AttemptRow& row = history->row();
    std::vector<uint32_t> ranks = history->ranks();
    if (options.tensors || options.histograms || options.updates) {
      std::erase_if(ranks, [&](uint32_t number) {
        const auto rank = history->roster().ranks().find(number);
        return history->nodes() > 1 &&
               (rank == history->roster().ranks().end() || rank->second.catalog.empty());
      });
    }
    if (ranks.size() >= row.world_size || row.steps == 0) continue;
    Log(absl::StrCat("attempt ", row.name, " of ", row.job, ": this covers ",
                     Coverage(ranks, row.world_size)));
  }
  return selected->Finish();
}

}  // namespace gradwatch::daemon

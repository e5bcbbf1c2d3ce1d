#include <cerrno>
#include <filesystem>
#include <memory>
#include <system_error>

#include "absl/strings/str_cat.h"
#include "base/log.h"
#include "base/status.h"
#include "daemon/cli/commands.h"
#include "daemon/cli/output.h"
#include "daemon/cli/table_writer.h"
#include "daemon/cli/terminal.h"
#include "daemon/replay/replayer.h"
#include "daemon/rules/config.h"
#include "daemon/views/incident_json.h"
#include "daemon/views/page.h"

namespace gradwatch::daemon {
namespace {

// For --rows.
class RowPrinter {
 public:
  absl::Status Add(const LogRow& row) {
    if (!writer_) writer_.emplace(stdout, TableWriter::Format::kCsv, columns_);
    attempt_ += row.step < std::exchange(step_, row.step) ? 1 : 0;
    writer_->Write(
        {attempt_, row.step, CellOf(row.values[kLossRole]), CellOf(row.values[kNormRole])});
    return absl::OkStatus();
  }

 private:
  const std::vector<std::string> columns_ = {"attempt", "step", "loss", "grad_norm"};
  std::optional<TableWriter> writer_;  // So that a file that is refused prints no header.
  int64_t attempt_ = 1;
  int64_t step_ = INT64_MIN;
};

}  // namespace

absl::Status Replay(const ReplayOptions& options, bool json) {
  const absl::StatusOr<Config> config = Config::Load(options.config);
  GW_RETURN_IF_ERROR(config.status());
  const auto refuse = [&](absl::string_view why) {
    return absl::InvalidArgumentError(absl::StrCat("cannot read ", options.file, ": ", why));
  };
  const auto close = [](std::FILE* file) { std::fclose(file); };
  const std::unique_ptr<std::FILE, decltype(close)> file(
      std::fopen(options.file == "-" ? "/dev/stdin" : options.file.c_str(), "rbe"), close);
  if (!file) return refuse(std::generic_category().message(errno));
  std::error_code error;
  if (const uintmax_t size = std::filesystem::file_size(options.file, error);
      !error && size > Source::kMaxBytes) {
    return refuse("it is larger than 16 GiB");
  }

  const std::string job = Printable(
      options.job.empty() ? std::filesystem::path(options.file).stem().string() : options.job);
  Settings settings = config->For(job);
  if (!options.objective.empty()) settings.objective = ObjectiveNamed(options.objective);
  Replayer replayer(job, settings);
  std::vector<LoggedAttempt> drawn;  // The last few.
  if (!options.report.empty()) {
    replayer.ShowStepsTo([&](const StepRow& step) {
      if (step.sequence == 0 && drawn.size() > kMaxOverlays) drawn.erase(drawn.begin());
      if (step.sequence == 0) drawn.emplace_back();
      drawn.back().curves.Add(step);
    });
  }
  RowPrinter printer;
  const absl::StatusOr<LogAccount> account = ReadLog(
      file.get(), options.columns,
      [&](const LogRow& row) { return options.rows ? printer.Add(row) : replayer.Add(row); });
  if (!account.ok()) return refuse(account.status().message());
  for (const std::string& line : Describe(*account)) Log(line);
  if (account->adversarial_or_rl && settings.objective == Objective::kUnknown) {
    Log("by its names this is RL or a GAN, so the loss need not fall (see --objective)");
  }
  const std::string doubt = WhyNoVerdict(*account);
  const std::string no_verdict = absl::StrCat(job, ": no verdict (", doubt, ")");
  if (!doubt.empty() && (json || options.rows)) Log(no_verdict);
  if (options.rows) return absl::OkStatus();

  const Terminal terminal(stdout);
  std::vector<Incident> all;
  const std::vector<Replayer::Attempt> attempts = replayer.Finish();
  for (const auto& [row, incidents] : attempts) {
    all.insert(all.end(), incidents.begin(), incidents.end());
    if (json) continue;
    for (const Incident& incident : incidents) terminal.PrintIncident(incident);
    if (doubt.empty()) terminal.PrintVerdict(row, incidents, "");
  }
  if (!doubt.empty() && !json) terminal.Print(no_verdict + "\n");
  if (json) terminal.Print(IncidentsAsJson(all));
  for (size_t i = 0; i < drawn.size(); ++i) {
    const auto& [row, incidents] = attempts[attempts.size() - drawn.size() + i];
    drawn[i].row = row;
    drawn[i].incidents = incidents;
  }
  return options.report.empty() ? absl::OkStatus()
                                : WritePage(RenderLogPage(drawn, doubt), options.report);
}

}  // namespace gradwatch::daemon

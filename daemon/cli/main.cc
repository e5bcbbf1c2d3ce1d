#include <CLI/CLI.hpp>
#include <exception>

#include "daemon/cli/commands.h"
#include "daemon/log.h"

namespace gradwatch::daemon {
namespace {

constexpr int kFailure = 1;
constexpr int kUsageError = 2;

CLI::App& AddCommand(CLI::App& app, const char* name, const char* description,
                     const std::string& examples) {
  return *app.add_subcommand(name, description)->footer("Examples:\n" + examples);
}

void AddServeOptions(CLI::App& command, ServeOptions& options) {
  command.add_option("--listen", options.listen, "Where ranks connect: unix:PATH or HOST:PORT")
      ->type_name("ADDRESS");
  command.add_option("--http", options.http, std::string("Where to serve HTTP [") + kDefaultHttp + "]")
      ->type_name("HOST:PORT");
  command.add_option("--data", options.data, "The data folder [$XDG_STATE_HOME/gradwatch]")
      ->type_name("DIR");
  command.add_option("--max-size", options.max_store_bytes, "The cap on the stored data [2GiB]")
      ->transform(CLI::AsSizeValue(false).description(""))
      ->check(CLI::Range(uint64_t{1} << 20, uint64_t{1} << 50).description(""))
      ->type_name("SIZE");
}

void AddSelection(CLI::App& command, Selection& selection) {
  command.add_option("--data", selection.data, "A data folder; repeat it to merge nodes")
      ->allow_extra_args(false)
      ->type_name("DIR");
  command.add_option("--job", selection.job, "Only this job")->type_name("NAME");
  command.add_option("--attempt", selection.attempt, "Only this attempt")->type_name("NAME");
}

int Report(const absl::Status& status) {
  if (status.ok()) return 0;
  Log(std::string(status.message()));
  return kFailure;
}

int Main(int argc, char** argv) {
  CLI::App app("Numerical telemetry for distributed training.", "gradwatch");
  app.set_version_flag("--version", "gradwatch " GRADWATCH_VERSION);
  app.require_subcommand(0, 1);
  ServeOptions serve_options;
  Selection selection;
  bool json = false;

  CLI::App& serve = AddCommand(app, "serve", "Run the node's daemon.",
                               "  gradwatch serve --data /var/lib/gradwatch");
  AddServeOptions(serve, serve_options);

  CLI::App& run = AddCommand(app, "run", "Run a command under a daemon of its own.",
                             "  gradwatch run -- torchrun --nproc-per-node 8 train.py");
  AddServeOptions(run, serve_options);
  std::vector<std::string> command;
  run.footer("The command follows --.\n\n" + run.get_footer());

  CLI::App& incidents = AddCommand(app, "incidents", "List what went wrong.",
                                   "  gradwatch incidents --job llama-7b --json");
  AddSelection(incidents, selection);
  incidents.add_flag("--json", json, "Print one JSON array");

  CLI::App& exporter = AddCommand(app, "export", "Write the stored values out.",
                                  "  gradwatch export --format csv -o steps.csv\n"
                                  "  gradwatch export --tensors --format jsonl");
  AddSelection(exporter, selection);
  ExportOptions export_options;
  exporter.add_option("--format", export_options.format, "The format [csv]")
      ->check(CLI::IsMember({"csv", "jsonl"}));
  exporter.add_option("-o,--output", export_options.output, "Write here, not to standard output")
      ->type_name("FILE");
  CLI::Option* tensors =
      exporter.add_flag("--tensors", export_options.tensors, "A row for each tensor of each step");
  exporter.add_flag("--histograms", export_options.histograms, "A row for each exponent of each tensor")
      ->excludes(tensors);
  exporter.add_flag("--per-rank", export_options.per_rank, "Do not merge the ranks")->needs(tensors);

  // What follows "--" is the user's command, which the parser must not touch.
  char** const dashes = std::find(argv, argv + argc, std::string_view("--"));
  if (dashes != argv + argc) command.assign(dashes + 1, argv + argc);
  try {
    app.parse(static_cast<int>(dashes - argv), argv);
    if (run && command.empty()) throw CLI::RequiredError("a command after --");
    if (!run && !command.empty()) throw CLI::ExtrasError(command);
  } catch (const CLI::Success& success) {
    return app.exit(success);
  } catch (const CLI::ParseError& error) {
    Log(std::string(error.what()) + "; see --help");
    return kUsageError;
  }

  if (serve) return Report(Serve(serve_options));
  if (run) {
    const absl::StatusOr<int> status = Run(serve_options, command);
    return status.ok() ? *status : Report(status.status());
  }
  if (incidents) return Report(ListIncidents(selection, json));
  if (exporter) return Report(Export(selection, export_options));
  std::fputs(app.help().c_str(), stderr);
  return kUsageError;
}

}  // namespace
}  // namespace gradwatch::daemon

int main(int argc, char** argv) {
  try {
    return gradwatch::daemon::Main(argc, argv);
  } catch (const std::exception& error) {
    std::fprintf(stderr, "gradwatch: %s\n", error.what());
    return gradwatch::daemon::kFailure;
  }
}

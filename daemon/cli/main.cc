#include <CLI/CLI.hpp>
#include <exception>

#include "base/log.h"
#include "base/units.h"
#include "daemon/cli/commands.h"
#include "daemon/rules/settings.h"

namespace gradwatch::daemon {
namespace {

constexpr int kFailure = 1;
constexpr int kUsageError = 2;

CLI::App& AddCommand(CLI::App& app, const char* name, const char* description,
                     const std::string& examples) {
  return *app.add_subcommand(name, description)->footer("Examples:\n" + examples);
}

CLI::IsMember IsKind() {
  std::vector<std::string> names;
  for (const KindInfo& kind : std::span(kKinds).subspan(1)) {
    if (kind.pass != Pass::kAside) names.emplace_back(kind.name);
  }
  return CLI::IsMember(names);
}

template <class T>
T ValueOf(const char* flag, const absl::StatusOr<T>& parsed) {
  if (parsed.ok()) return *parsed;
  throw CLI::ValidationError(flag + (" takes " + std::string(parsed.status().message())));
}

void AddSize(CLI::App& command, const char* flag, uint64_t& bytes, const char* help) {
  const auto set = [flag, &bytes](const std::string& text) {
    bytes = ValueOf(flag, ParseBytes(text));
  };
  command.add_option_function<std::string>(flag, set, help)->type_name("SIZE");
}

void AddTime(CLI::App& command, const char* flag, std::optional<Seconds>& seconds,
             const char* help) {
  const auto set = [flag, &seconds](const std::string& text) {
    seconds = ValueOf(flag, ParseSeconds(text));
  };
  command.add_option_function<std::string>(flag, set, help)->type_name("TIME");
}

CLI::Option* AddUrls(CLI::App& command, const char* flag, std::vector<std::string>& urls,
                     const char* help) {
  return command.add_option(flag, urls, help)->allow_extra_args(false)->type_name("URL");
}

void AddConfig(CLI::App& command, std::string& path) {
  command.add_option("--config", path, "Limits, severities and silencing")->type_name("FILE");
}

void AddOutput(CLI::App& command, std::string& path) {
  command.add_option("-o,--output", path, "Write here, not to standard output")->type_name("PATH");
}

void AddExportOptions(CLI::App& command, ExportOptions& options) {
  command.add_option("--format", options.format, "The format [csv]; tensorboard needs -o DIR")
      ->check(CLI::IsMember({"csv", "jsonl", "tensorboard"}));
  AddOutput(command, options.output);
  CLI::Option* tensors =
      command.add_flag("--tensors", options.tensors, "A row for each tensor of each step");
  CLI::Option* per_rank =
      command.add_flag("--per-rank", options.per_rank, "Do not merge the ranks");
  CLI::Option* histograms =
      command
          .add_flag("--histograms", options.histograms, "A row for each exponent of each tensor")
          ->excludes(tensors, per_rank);
  CLI::Option* updates =
      command
          .add_flag("--updates", options.updates, "A row for each sampled update of each weight")
          ->excludes(tensors, per_rank, histograms);
  CLI::Option* scalars =
      command
          .add_flag("--scalars", options.scalars, "A row for each value of the job's own scalars")
          ->excludes(tensors, histograms, updates);
  CLI::Option* notes =
      command.add_flag("--notes", options.notes, "A row for each rank's notes on each step")
          ->excludes(tensors, histograms, updates, scalars);
  command
      .add_flag("--attempts", options.attempts,
                "A row for each attempt, with its verdict and safe step")
      ->excludes(tensors, per_rank, histograms, updates, scalars, notes);
  command
      .add_option("names", options.globs,
                  "Only tensors that match these globs, or lie under these names")
      ->type_name("GLOB");
  command.add_option("--kind", options.kind, "Only tensors of this kind")
      ->check(IsKind())
      ->excludes(scalars, notes);
  command.add_option("--rank", options.rank, "Only this rank's values")
      ->type_name("RANK")
      ->excludes(histograms, updates);
  command
      .add_option_function<int64_t>(
          "--step", [&options](int64_t step) { options.from_step = options.to_step = step; },
          "Only this step")
      ->type_name("STEP");
  command.add_option("--from-step", options.from_step, "Leave out earlier steps")
      ->type_name("STEP");
  command.add_option("--to-step", options.to_step, "Leave out later steps")->type_name("STEP");
  command
      .add_option("--summarize", options.summary_steps,
                  "A row for each run of this many steps, such as an epoch")
      ->check(CLI::Range(int64_t{1}, int64_t{1} << 53).description(""))
      ->type_name("STEPS")
      ->excludes(histograms, updates, scalars, notes);
}

void AddShowOptions(CLI::App& command, ShowOptions& options) {
  command
      .add_option("names", options.globs,
                  "Only tensors that match these globs, or lie under these names")
      ->type_name("GLOB");
  command.add_option("--step", options.step, "The step [the last]")->type_name("STEP");
  command.add_option("--rank", options.rank, "One rank's values [all, merged]")->type_name("RANK");
  command.add_option("--kind", options.kind, "What to show [grad]")->check(IsKind());
  command.add_option("--sort", options.sort, "The order of siblings [order]")
      ->check(CLI::IsMember({"order", "name", "norm", "rms", "abs_max", "nonfinite"}));
  command.add_option("--depth", options.depth, "Fold the tree below this level")
      ->type_name("LEVELS");
}

void AddReplayOptions(CLI::App& command, ReplayOptions& options) {
  command.add_option("file", options.file, "A table, JSON, a text log or a TensorBoard event file")
      ->required()
      ->type_name("FILE");
  AddConfig(command, options.config);
  command.add_option("--job", options.job, "The job's name [the file's]")->type_name("NAME");
  command
      .add_option("--objective", options.objective, "Whether the loss is meant to fall [inferred]")
      ->check(CLI::IsMember(
          std::vector<std::string>(std::begin(kObjectiveNames), std::end(kObjectiveNames))));
  for (size_t role = 0; role < kRoles; ++role) {
    command
        .add_option(std::string(kRoleFlags[role]), options.columns[role],
                    "The column with the " + std::string(kRoleNames[role]) + ", or 'none'")
        ->type_name("NAME");
  }
}

void AddHttpOptions(CLI::App& command, ServeOptions& options) {
  const auto add = [&](const char* flag, const char* type, std::string& value,
                       const std::string& help) {
    command.add_option(flag, value, help)->type_name(type);
  };
  command.option_defaults()->group("HTTP");
  add("--http", "HOST:PORT", options.http,
      std::string("Where to serve HTTP [") + kDefaultHttp + "]");
  add("--http-tls", "DIR", options.http_tls, "HTTPS, with tls.crt and tls.key in this folder");
  add("--token-file", "FILE", options.token_file, "Ask clients for the token in this file");
  add("--page-url", "URL", options.page_url,
      "Where readers find the page; alerts link to it [this daemon's page]");
}

void AddServeOptions(CLI::App& command, ServeOptions& options) {
  const auto add = [&](const char* flag, const char* type, std::string& value,
                       const std::string& help) {
    return command.add_option(flag, value, help)->type_name(type);
  };
  add("--data", "DIR", options.data, "The data folder [$XDG_STATE_HOME/gradwatch]");
  add("--archive", "DIR|s3://BUCKET/PREFIX", options.archive,
      "Also keep the evidence here, for all nodes")
      ->envname("GRADWATCH_ARCHIVE");
  AddSize(command, "--max-size", options.max_store_bytes, "The cap on the stored data [2GiB]");
  AddConfig(command, options.config);
  AddTime(command, "--stall-after", options.stall_after,
          "Warn after this long with no progress [120s]");

  command.option_defaults()->group("Ranks");
  add("--listen", "ADDRESS", options.listen, "Where ranks connect: unix:PATH or HOST:PORT");
  add("--socket-mode", "MODE", options.socket_mode, "660 or 666 lets other users connect [600]");
  CLI::Option* tls = add("--listen-tls", "DIR", options.listen_tls,
                         "Mutual TLS, with tls.crt, tls.key and ca.crt in this folder");
  command.add_flag("--listen-insecure", options.listen_insecure, "Allow any host, without TLS")
      ->excludes(tls);
  AddSize(command, "--max-rate", options.max_bytes_per_second,
          "What one job may send in a second [64MiB]");

  AddHttpOptions(command, options);
  command.add_flag("--metrics-only", options.metrics_only, "Serve neither the page nor --from");

  command.option_defaults()->group("Alerts");
  AddUrls(command, "--alertmanager", options.alertmanagers, "Push alerts here; repeat it for each")
      ->envname("GRADWATCH_ALERTMANAGER");
  AddUrls(command, "--webhook", options.webhooks,
          "Post each incident to this chat, pager or server; repeatable")
      ->envname("GRADWATCH_WEBHOOK");
  add("--on-incident", "COMMAND", options.on_incident,
      "Run this command, with no shell, and the incident's JSON as its input");
  add("--docs-url", "URL", options.docs_url, "Your copy of the docs, for links to the runbook");
  AddTime(command, "--linger", options.linger, "At the end, wait this long for one more scrape");
}

void AddStopOptions(CLI::App& command, StopOptions& options) {
  command.option_defaults()->group("Stopping and resuming");
  CLI::Option* on =
      command.add_option("--stop-on", options.on, "End the command at an incident this severe")
          ->check(CLI::IsMember({"critical", "warning"}));
  command.add_option("--stop-status", options.status, "The exit status after such a stop [93]")
      ->check(CLI::Range(0, 255).description(""))
      ->type_name("STATUS")
      ->needs(on);
}

void AddData(CLI::App& command, Selection& selection) {
  command.add_option("--data", selection.data, "A data folder; repeat it to merge nodes")
      ->allow_extra_args(false)
      ->type_name("DIR");
  command
      .add_option("--archive", selection.archive,
                  "An archive [$GRADWATCH_ARCHIVE, with no other data]")
      ->type_name("DIR|s3://BUCKET/PREFIX");
}

void AddSelection(CLI::App& command, Selection& selection) {
  AddData(command, selection);
  CLI::Option* from =
      AddUrls(command, "--from", selection.from, "A running daemon; repeat it to merge nodes");
  command.add_option("--token-file", selection.token_file, "The token that those daemons ask for")
      ->needs(from)
      ->type_name("FILE");
  command.add_option("--owner", selection.owner, "Only this user's jobs [in an archive, yours]")
      ->type_name("NAME");
  command.add_option("--job", selection.job, "Only this job")->type_name("NAME");
  command.add_option("--attempt", selection.attempt, "Only this attempt")->type_name("NAME");
}

int Report(const absl::Status& status) {
  if (status.ok()) return 0;
  Log(std::string(status.message()));
  return kFailure;
}

// As diff(1) does.
int ReportDiff(const absl::StatusOr<bool>& equal) {
  if (equal.ok()) return *equal ? 0 : 1;
  Report(equal.status());
  return kUsageError;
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
                             "  gradwatch run --attach -- torchrun --nproc-per-node 8 train.py");
  AddServeOptions(run, serve_options);
  StopOptions stop_options;
  AddStopOptions(run, stop_options);
  bool resume = false;
  run.add_flag("--resume", resume,
               "Put the job's safe checkpoint in RESUME_FROM, or refuse to start");
  AttachOptions attach_options;
  run.option_defaults()->group("Attaching");
  CLI::Option* attach =
      run.add_flag("--attach", attach_options.on, "Watch a script that has no Watch of its own");
  run.add_option("--set", attach_options.options,
                 "An option of the attached Watch, as in activations=all; repeatable")
      ->allow_extra_args(false)
      ->type_name("NAME=VALUE")
      ->needs(attach);
  std::vector<std::string> command;
  run.footer("The command follows --.\n\n" + run.get_footer());

  CLI::App& incidents = AddCommand(app, "incidents", "List what went wrong.",
                                   "  gradwatch incidents --job llama-7b --json");
  AddSelection(incidents, selection);
  incidents.add_flag("--json", json, "Print one JSON array");

  CLI::App& exporter =
      AddCommand(app, "export", "Write the stored values out.",
                 "  gradwatch export --format csv -o steps.csv\n"
                 "  gradwatch export --summarize 1000 --format jsonl\n"
                 "  gradwatch export --tensors --format tensorboard -o runs/gradwatch");
  AddSelection(exporter, selection);
  ExportOptions export_options;
  AddExportOptions(exporter, export_options);

  CLI::App& explain =
      AddCommand(app, "explain", "Tell the story of one incident.",
                 "  gradwatch explain\n  gradwatch explain k3f9\n"
                 "  gradwatch explain --from http://node-0:19470 --from http://node-1:19470");
  AddSelection(explain, selection);
  std::string id;
  explain.add_option("id", id, "The incident's id, or its start [the latest attempt's worst]")
      ->type_name("ID");

  CLI::App& checkpoint = AddCommand(
      app, "checkpoint", "Print the newest safe checkpoint that is still as it was saved.",
      "  path=$(gradwatch checkpoint --job llama-7b) && python train.py --resume \"$path\"\n\n"
      "The status is 1 if none is safe or none was saved, and 3 if it cannot tell.");
  AddSelection(checkpoint, selection);

  CLI::App& diff =
      AddCommand(app, "diff", "Find the first step, rank and tensor at which two runs differ.",
                 "  gradwatch diff before/ after/\n  gradwatch diff --data /var/lib/gradwatch "
                 "ATTEMPT ATTEMPT");
  AddSelection(diff, selection);
  diff.remove_option(diff.get_option("--attempt"));
  std::vector<std::string> runs;
  diff.add_option("runs", runs, "Two data folders, or two attempts")
      ->required()
      ->expected(2)
      ->type_name("RUN");
  diff.add_flag("--json", json, "Print one JSON object");

  CLI::App& show =
      AddCommand(app, "show", "Show a step's statistics as a tree.",
                 "  gradwatch show --depth 2 --sort norm\n"
                 "  gradwatch show --step 4120 --rank 3 --kind activation 'blocks.1*'");
  AddSelection(show, selection);
  ShowOptions show_options;
  AddShowOptions(show, show_options);

  CLI::App& report = AddCommand(app, "report", "Write the latest attempt's page as one HTML file.",
                                "  gradwatch report --job llama-7b -o report.html");
  AddSelection(report, selection);
  std::string report_path;
  AddOutput(report, report_path);

  CLI::App& view = AddCommand(app, "view", "Serve the page of an archive or a data folder.",
                              "  gradwatch view --archive s3://runs/gradwatch");
  AddData(view, selection);
  AddHttpOptions(view, serve_options);

  CLI::App& replay = AddCommand(app, "replay", "Run the rules over a log that you already have.",
                                "  gradwatch replay checkpoint-500/trainer_state.json\n"
                                "  gradwatch replay metrics.csv --loss train/ce --json");
  ReplayOptions replay_options;
  AddReplayOptions(replay, replay_options);
  replay.add_flag("--rows", replay_options.rows, "Print what was read, as CSV, and run no rules")
      ->excludes(replay.add_flag("--json", json, "Print one JSON array"));
  replay.add_option("-o,--report", replay_options.report, "Also write the page, as one HTML file")
      ->type_name("PATH")
      ->excludes("--rows");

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

  if (selection.data.empty() && selection.from.empty() && selection.archive.empty()) {
    selection.archive = Variable("GRADWATCH_ARCHIVE");
  }
  if (serve) return Report(Serve(serve_options));
  if (run) {
    const absl::StatusOr<int> status =
        Run(serve_options, stop_options, attach_options, resume, command);
    return status.ok() ? *status : Report(status.status());
  }
  if (view) return Report(View(selection, serve_options));
  if (incidents) return Report(ListIncidents(selection, json));
  if (explain) return Report(Explain(selection, id));
  if (checkpoint) return PrintCheckpoint(selection);
  if (diff) return ReportDiff(Diff(selection, runs[0], runs[1], json));
  if (show) return Report(Show(selection, show_options));
  if (report) return Report(WriteReport(selection, report_path));
  if (replay) return Report(Replay(replay_options, json));
  if (exporter) return Report(Export(selection, std::move(export_options)));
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

#include <unistd.h>

#include <cerrno>
#include <filesystem>
#include <system_error>

#include "absl/cleanup/cleanup.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "absl/strings/strip.h"
#include "base/log.h"
#include "daemon/cli/attach.h"
#include "daemon/cli/checkpoint.h"
#include "daemon/cli/child.h"
#include "daemon/cli/commands.h"
#include "daemon/cli/daemon.h"
#include "daemon/cli/options.h"
#include "daemon/cli/selection.h"
#include "daemon/cli/stopper.h"
#include "daemon/cli/supervisor.h"
#include "daemon/incidents/wording.h"

namespace gradwatch::daemon {
namespace {

// A shell's exit statuses.
constexpr int kCannotExecute = 126;
constexpr int kNotFound = 127;

std::set<pid_t> RanksOf(const Node& node) {
  std::set<pid_t> ranks;
  node.Inspect([&](const Node::View& view) {
    for (const auto& [name, job] : view.jobs) {
      for (const auto& attempt : job.attempts()) {
        for (const auto& [number, rank] : attempt->roster().ranks()) {
          if (rank.pid != 0) ranks.insert(static_cast<pid_t>(rank.pid));
        }
      }
    }
  });
  return ranks;
}

// Returns the command's status.
int Supervise(const Child& child, Supervisor& supervisor, Daemon& daemon,
              std::optional<Stopper>& stopper, Launch launch) {
  for (;;) {
    const std::optional<siginfo_t> signal = daemon.Wait();
    if (MainLoop::Ends(signal)) {
      launch.told_to_stop = true;
      daemon.NoteLaunch(launch);
    }
    const std::optional<Child::Exit> exit =
        signal || child.Poll() ? supervisor.Poll(RanksOf(daemon.node()), daemon.hook_pid())
                               : std::nullopt;
    if (stopper && !launch.stopped && stopper->Look(daemon.node(), Now()) && !exit) {
      launch.told_to_stop = launch.stopped = true;
      daemon.NoteLaunch(launch);
    }
    if (stopper && launch.stopped && stopper->End(supervisor.roots(), Now())) continue;
    if (exit) {
      launch.told_to_stop |= exit->status() == Child::Exit{.signal = SIGINT}.status();
      daemon.AwaitHeritage();
      // A job that stops itself may do so by failing.
      if (stopper) stopper->Look(daemon.node(), Now());
      if (!stopper || !stopper->reason()) launch.failure = exit->Failure();
      daemon.NoteLaunch(launch);
      return exit->status();
    }
    if (signal) supervisor.Pass(*signal, RanksOf(daemon.node()));
  }
}

void PrintVerdicts(const Node& node, int status, bool attached) {
  const Terminal terminal(stderr);
  bool any = false;
  node.Inspect([&](const Node::View& view) {
    for (const auto& [name, job] : view.jobs) {
      for (const auto& attempt : job.attempts()) {
        if (!attempt->began_here()) continue;
        std::vector<uint32_t> ranks;
        for (const auto& [number, rank] : attempt->roster().ranks()) ranks.push_back(number);
        terminal.PrintVerdict(attempt->row(), attempt->incidents(),
                              attempt->roster().is_part()
                                  ? "Covers " + Coverage(ranks, attempt->row().world_size) + "."
                                  : "");
        any = true;
      }
    }
  });
  if (!any && status != 0) {
    Log(absl::StrCat("no data: the command failed, with status ", status, ", before it reported"));
  } else if (!any) {
    Log(absl::StrCat("no data: nothing reported. ",
                     attached ? "Does the command call backward, in a Python "
                                "that has gradwatch installed"
                              : "Does the command create a gradwatch.Watch (if not, use --attach)",
                     ", and is GRADWATCH_DISABLE unset?"));
  }
}

JobHint HintFor(const ServeOptions& options, const AttachOptions& attach,
                const std::vector<std::string>& command) {
  std::string name = Variable("GRADWATCH_JOB");
  for (const std::string& option : attach.options) {
    if (option.starts_with("job=")) name = option.substr(option.find('=') + 1);
  }
  if (!name.empty()) return {Printable(Shortened(name)), /*is_name=*/true};
  std::error_code ignored;
  const std::string place = std::filesystem::current_path(ignored);
  return {absl::StrCat(StableHash(place + "\n" + absl::StrJoin(command, "\n"))), false,
          !options.data.empty() && options.archive.empty()};
}

// If this attempt left no trace in the archive, the next would begin again from before it.
WhereToResume Prepare(const Selection& selection, const JobHint& hint) {
  WhereToResume answer = FindWhereToResume(selection, &hint);
  const auto archive = ArchiveOf(selection);
  if (answer.outcome > WhereToResume::Outcome::kNothingSaved || !archive.ok() || !*archive) {
    return answer;
  }
  const absl::Status status = (*archive)->TryWriting(OwnerName());
  if (status.ok()) return answer;
  return {WhereToResume::Outcome::kUnknown,
          absl::StrCat("the next start would not know what this one saves, since the archive ",
                       (*archive)->bucket().name(), " cannot be written: ", status.message())};
}

void Tell(const WhereToResume& answer) {
  if (answer.outcome == WhereToResume::Outcome::kFound) {
    Log(absl::StrCat("resuming from ", Printable(answer.path), answer.words.empty() ? "" : ". ",
                     answer.words));
  } else if (answer.outcome == WhereToResume::Outcome::kNothingSaved) {
    Log("no checkpoint has been declared yet, so RESUME_FROM is empty");
  } else {
    Log(absl::StrCat("not starting: ", absl::StripSuffix(answer.words, "."),
                     ". To choose for yourself, leave out --resume."));
  }
}

}  // namespace

absl::StatusOr<int> Run(ServeOptions options, const StopOptions& stop, const AttachOptions& attach,
                        bool resume, const std::vector<std::string>& command) {
  JobHint hint = HintFor(options, attach, command);
  hint.attached = attach.on;
  Launch launch{.name = hint.launch, .owner = OwnerName(), .resumes = resume};
  if (resume) {
    const auto data = options.data.empty() ? DefaultDataFolder() : options.data;
    if (!data.ok()) return data.status();
    const WhereToResume answer = Prepare({.data = {*data}, .archive = options.archive}, hint);
    Tell(answer);
    if (answer.outcome > WhereToResume::Outcome::kNothingSaved) return answer.status();
    launch.resume_from = answer.path;
  }

  // Not under TMPDIR, which may be too long for a socket's path.
  std::string folder = "/tmp/gradwatch-run-XXXXXX";
  if (mkdtemp(folder.data()) == nullptr) {
    return absl::UnavailableError("cannot make a folder in /tmp: " +
                                  std::generic_category().message(errno));
  }
  const absl::Cleanup remove_folder = [&] {
    std::error_code ignored;
    std::filesystem::remove_all(folder, ignored);
  };
  if (options.listen.empty()) options.listen = absl::StrCat("unix:", folder, "/daemon.sock");

  absl::StatusOr<std::map<std::string, std::string>> variables =
      std::map<std::string, std::string>();
  if (attach.on) variables = PrepareAttach(attach, stop, folder);
  if (!variables.ok()) return variables.status();

  const auto started = Daemon::Start(options, Daemon::Defaults::kYielding);
  if (!started.ok()) return started.status();
  Daemon& daemon = **started;
  Log(absl::StrCat("page and /metrics at ", daemon.url(), "/; data in ", daemon.data_folder()));

  daemon.NoteLaunch(launch);
  if (resume) (*variables)["RESUME_FROM"] = launch.resume_from;
  if (!stop.on.empty()) (*variables)["_GRADWATCH_STOP_ON"] = stop.on;  // For the adapters.
  (*variables)["GRADWATCH_ADDRESS"] = daemon.ingest_address().ToString();
  Child child;
  Supervisor supervisor(child);
  if (const int error = child.Start(command, *variables, daemon.original_signal_mask());
      error != 0) {
    Log(absl::StrCat("cannot run ", command.front(), ": ", std::generic_category().message(error)));
    return error == ENOENT ? kNotFound : kCannotExecute;
  }
  std::optional<Stopper> stopper;
  if (const auto least = FromName<Severity>(kSeverityNames, stop.on)) stopper.emplace(*least);
  const int status = Supervise(child, supervisor, daemon, stopper, launch);
  daemon.StopIngest(Daemon::JobIs::kOver);
  PrintVerdicts(daemon.node(), status, attach.on);
  if (stopper) stopper->Look(daemon.node(), Now());
  const std::optional<std::string> reason = stopper ? stopper->reason() : std::nullopt;
  if (reason) Log(absl::StrCat("stopped, with status ", stop.status, ", for ", *reason));
  daemon.Linger();
  return reason ? stop.status : status;
}

}  // namespace gradwatch::daemon

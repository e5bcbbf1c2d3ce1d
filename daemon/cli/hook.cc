#include "daemon/cli/hook.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/wait.h>
#include <unistd.h>
#include <wordexp.h>

#include <algorithm>
#include <array>
#include <cerrno>
#include <system_error>
#include <utility>

#include "absl/cleanup/cleanup.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_split.h"
#include "base/log.h"
#include "daemon/cli/child.h"
#include "daemon/views/incident_json.h"

namespace gradwatch::daemon {
namespace {

bool CanRun(const std::string& program) {
  if (program.find('/') != std::string::npos) return access(program.c_str(), X_OK) == 0;
  const std::vector<std::string> folders = absl::StrSplit(Variable("PATH"), ':');
  return std::ranges::any_of(folders, [&](const std::string& folder) {
    return access(absl::StrCat(folder, "/", program).c_str(), X_OK) == 0;
  });
}

}  // namespace

absl::StatusOr<std::unique_ptr<Hook>> Hook::For(const std::string& command, const sigset_t& mask) {
  wordexp_t split{};
  // NOLINTNEXTLINE(concurrency-mt-unsafe): it runs before any thread is started.
  if (wordexp(command.c_str(), &split, WRDE_NOCMD) != 0) {
    return absl::InvalidArgumentError(
        "it runs with no shell, so it cannot have |, >, ; or $(...), or an open quote; put those "
        "in a script");
  }
  std::vector<std::string> words(split.we_wordv, split.we_wordv + split.we_wordc);
  wordfree(&split);
  if (words.empty() || !CanRun(words.front())) {
    return absl::NotFoundError(
        absl::StrCat("there is no program '", words.empty() ? "" : words.front(), "' to run"));
  }
  return std::unique_ptr<Hook>(new Hook(std::move(words), mask));
}

Hook::~Hook() {
  if (running_) Finish(*running_, "was still running when the daemon ended, and has been killed");
}

void Hook::Add(const Incident& incident) {
  if (waiting_.size() < kMaxWaiting) {
    waiting_.push_back(IncidentAsJson(incident));
  } else if (!std::exchange(said_full_, true)) {
    Log("--on-incident cannot keep up, so it is not run for some incidents");
  }
}

void Hook::Tick(Seconds now) {
  if (running_) {
    // A command that floods fills its pipe, and waits for the next tick.
    std::array<char, 1 << 16> buffer{};
    int status = 0;
    const bool ended = waitpid(running_->pid, &status, WNOHANG) == running_->pid;
    if (const ssize_t got = read(running_->output, buffer.data(), buffer.size()); got > 0) {
      running_->said.append(buffer.data(),
                            std::min<size_t>(got, kMaxOutputBytes - running_->said.size()));
    }
    if (!ended && now < running_->deadline) return;
    if (ended) running_->pid = 0;
    Finish(*running_, ended
                          ? Child::Exit::From(status).Failure()
                          : absl::StrCat("did not end in ", kPatience, " s, and has been killed"));
    running_.reset();
  }
  if (waiting_.empty()) return;
  Start(waiting_.front(), now);
  waiting_.pop_front();
}

void Hook::Start(const std::string& json, Seconds now) {
  // The command's input is a file in memory, so the command need not read it.
  const int input = memfd_create("incident", MFD_CLOEXEC);
  std::array<int, 2> output = {-1, -1};
  const absl::Cleanup close_its_ends = [&] {
    close(input);
    close(output[1]);
  };
  pid_t pid = 0;
  const bool ready = input >= 0 && pwrite(input, json.data(), json.size(), 0) >= 0 &&
                     pipe2(output.data(), O_CLOEXEC) == 0 &&
                     fcntl(output[0], F_SETFL, O_NONBLOCK) == 0;
  if (const int error = ready ? Spawn(words_, environ, mask_, Pipes{input, output[1]}, pid) : errno;
      error != 0) {
    close(output[0]);
    return Log("cannot run --on-incident: " + std::generic_category().message(error));
  }
  running_ = Running{pid, output[0], now + kPatience};
}

void Hook::Finish(Running& running, const std::string& trouble) {
  if (running.pid != 0) {
    kill(-running.pid, SIGKILL);
    waitpid(running.pid, nullptr, 0);
  }
  close(running.output);
  constexpr size_t kMaxLines = 20;
  const std::vector<std::string> lines = absl::StrSplit(running.said, '\n', absl::SkipEmpty());
  for (size_t i = 0; i < std::min(lines.size(), kMaxLines); ++i) Log("--on-incident: " + lines[i]);
  if (!trouble.empty()) Log(absl::StrCat("--on-incident: ", words_.front(), " ", trouble));
}

}  // namespace gradwatch::daemon

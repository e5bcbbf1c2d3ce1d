#pragma once

#include <sys/types.h>

#include <csignal>
#include <deque>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "base/clock.h"
#include "daemon/incidents/incident.h"

namespace gradwatch::daemon {

// The command of --on-incident. It runs for one incident at a time, with no shell, and with the
// incident's JSON on its input. The main thread drives it, and never waits for it.
class Hook {
 public:
  static constexpr size_t kMaxWaiting = 100;
  static constexpr Seconds kPatience = 60;
  static constexpr size_t kMaxOutputBytes = 4096;  // Of one run, in the daemon's log.

  // `mask` is the command's signal mask.
  static absl::StatusOr<std::unique_ptr<Hook>> For(const std::string& command,
                                                   const sigset_t& mask);
  ~Hook();

  void Add(const Incident& incident);
  void Tick(Seconds now);
  bool idle() const { return !running_ && waiting_.empty(); }
  pid_t pid() const { return running_ ? running_->pid : 0; }

 private:
  struct Running {
    pid_t pid;
    int output;
    Seconds deadline;
    std::string said = {};
  };

  Hook(std::vector<std::string> words, const sigset_t& mask)
      : words_(std::move(words)), mask_(mask) {}
  void Start(const std::string& json, Seconds now);
  void Finish(Running& running, const std::string& trouble);

  std::vector<std::string> words_;
  const sigset_t mask_;
  std::deque<std::string> waiting_;
  std::optional<Running> running_;
  bool said_full_ = false;
};

}  // namespace gradwatch::daemon

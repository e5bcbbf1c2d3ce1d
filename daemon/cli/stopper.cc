#include "daemon/cli/stopper.h"

#include <algorithm>
#include <csignal>
#include <filesystem>
#include <fstream>
#include <utility>
#include <vector>

#include "absl/strings/numbers.h"
#include "absl/strings/str_split.h"
#include "daemon/incidents/wording.h"

namespace gradwatch::daemon {
namespace {

struct Process {
  pid_t parent = 0;
  std::string started;
};

std::map<pid_t, Process> LiveProcesses() {
  constexpr size_t kState = 0;  // Of the fields after the name.
  constexpr size_t kParent = 1;
  constexpr size_t kStartTime = 19;
  std::map<pid_t, Process> all;
  std::error_code ignored;
  for (const auto& entry : std::filesystem::directory_iterator("/proc", ignored)) {
    pid_t pid = 0;
    std::string line;
    if (!absl::SimpleAtoi(entry.path().filename().string(), &pid) ||
        !std::getline(std::ifstream(entry.path() / "stat"), line)) {
      continue;
    }
    const std::vector<std::string> fields =
        absl::StrSplit(line.substr(line.rfind(')') + 1), ' ', absl::SkipEmpty());
    pid_t parent = 0;
    if (fields.size() > kStartTime && fields[kState] != "Z" &&
        absl::SimpleAtoi(fields[kParent], &parent)) {
      all[pid] = {parent, fields[kStartTime]};
    }
  }
  return all;
}

}  // namespace

bool Stopper::Look(const Node& node, Seconds now) {
  bool patient = false;
  node.Inspect([&](const Node::View& view) {
    for (const auto& [name, job] : view.jobs) {
      for (const auto& attempt : job.attempts()) {
        if (!attempt->began_here()) continue;
        for (const Incident& incident : attempt->incidents()) {
          if (!incident.stops() || incident.severity < least_) continue;
          if (!reason_) since_ = now;
          reason_ = reason_.value_or(Headline(incident));
          patient |= incident.awaits_rerun();
          if (!incident.stands()) continue;
          for (const auto& [number, rank] : attempt->roster().ranks())
            harmed_.insert(static_cast<pid_t>(rank.pid));
        }
        patient |= std::ranges::any_of(attempt->roster().ranks(), [](const auto& entry) {
          return entry.second.heartbeat && entry.second.heartbeat->stops_itself;
        });
      }
    }
  });
  return reason_ && now - since_ >= (patient ? kForItself : kDelay);
}

bool Stopper::End(pid_t command, Seconds now) {
  // A launcher gives each rank a session of its own, and a shell passes no signal on.
  const std::map<pid_t, Process> live = LiveProcesses();
  if (const auto own = live.find(command); own != live.end())
    processes_[command] = own->second.started;
  std::erase_if(processes_, [&](const auto& entry) {
    const auto found = live.find(entry.first);
    return found == live.end() || found->second.started != entry.second;
  });
  for (size_t known = 0; known != processes_.size();) {
    known = processes_.size();
    for (const auto& [pid, process] : live) {
      if (processes_.contains(process.parent)) processes_[pid] = process.started;
    }
  }
  if (!told_at_ || now - *told_at_ > kForTerm) {
    for (const pid_t pid : harmed_) {
      if (processes_.contains(pid)) kill(pid, SIGKILL);
    }
    for (const auto& [pid, started] : processes_) kill(pid, told_at_ ? SIGKILL : SIGTERM);
  }
  told_at_ = told_at_.value_or(now);
  return !processes_.empty() && now - *told_at_ < 2 * kForTerm;
}

}  // namespace gradwatch::daemon

#pragma once

#include <sys/types.h>

#include <map>
#include <set>
#include <string>

namespace gradwatch::daemon {

// This machine's processes at one moment, from /proc.
class Processes {
 public:
  struct Process {
    pid_t parent = 0;
    std::string started;  // Ids are used again, and this tells their holders apart.
    bool is_zombie = false;
  };

  Processes();

  const std::map<pid_t, Process>& all() const { return all_; }
  std::set<pid_t> ChildrenOf(pid_t parent) const;

  // Those of `roots` that are there, and all that descend from them.
  std::set<pid_t> Under(const std::set<pid_t>& roots) const;

  // Whether the process has a handler for the signal, and whether the signal is pending for it.
  static bool Catches(pid_t pid, int signal);
  static bool HasPending(pid_t pid, int signal);

 private:
  std::map<pid_t, Process> all_;
};

}  // namespace gradwatch::daemon

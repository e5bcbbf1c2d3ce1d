// The command that `gradwatch run` starts.
#pragma once

#include <sys/types.h>

#include <csignal>
#include <map>
#include <optional>
#include <string>
#include <vector>

namespace gradwatch::daemon {

// Starts a program, with the signal mask `mask`. With pipes, those are its input and both its
// outputs, and it leads a process group of its own. Returns 0, or an errno.
struct Pipes {
  int input;
  int output;
};
int Spawn(std::vector<std::string> command, char* const* environment, const sigset_t& mask,
          std::optional<Pipes> pipes, pid_t& pid);

// The signals that it forwards must be blocked in every thread.
class Child {
 public:
  struct Exit {
    int code = 0;
    int signal = 0;  // The signal that killed the child, or 0.

    static Exit From(int wait_status);
    int status() const { return signal == 0 ? code : 128 + signal; }  // As a shell gives it.
    std::string Failure() const;                                      // Empty if it succeeded.
  };

  // Returns 0, or an errno. `mask` is the child's signal mask. From then on, if the daemon aborts,
  // this process still waits for the child, forwards signals to it, and exits with its status.
  int Start(std::vector<std::string> command, const std::map<std::string, std::string>& variables,
            const sigset_t& mask);

  // Does not wait.
  std::optional<Exit> Poll() const;

  pid_t pid() const { return pid_; }

 private:
  pid_t pid_ = 0;
};

}  // namespace gradwatch::daemon

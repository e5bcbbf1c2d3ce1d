// The one answer of `gradwatch checkpoint` and `gradwatch run --resume`.
#pragma once

#include <string>

#include "daemon/cli/commands.h"

namespace gradwatch::daemon {

struct WhereToResume {
  enum class Outcome : uint8_t { kFound, kNothingSaved, kNoneSafe, kUnknown };

  Outcome outcome;
  std::string words;  // Why there is none, or what else the user should know of the one found.
  std::string path;

  int status() const {
    return outcome == Outcome::kFound ? 0 : outcome == Outcome::kUnknown ? 3 : 1;
  }
};

// How `run` picks its job out of the data, before the command has said what it is called.
struct JobHint {
  std::string launch;  // The job's name, or else a hash of the command.
  bool is_name = false;
  bool owns_folder = false;  // The data folder was given, so it is taken to be this job's.
  bool attached = false;
};

WhereToResume FindWhereToResume(const Selection& selection, const JobHint* hint = nullptr);

}  // namespace gradwatch::daemon

#pragma once

#include <cstdio>
#include <optional>
#include <span>
#include <string>

#include "daemon/incidents/incident.h"
#include "daemon/store/history.h"
#include "daemon/views/evidence.h"
#include "daemon/views/home.h"

namespace gradwatch::daemon {

// Writes for a person, in colour only if `file` is a terminal and NO_COLOR is not set.
class Terminal {
 public:
  // With a `home`, an incident ends in the command that explains it.
  explicit Terminal(std::FILE* file, std::optional<Home> home = std::nullopt);

  void Print(const std::string& text) const;
  void PrintIncident(const Incident& incident) const;
  void PrintTable(const Table& table) const;
  // For a log, `attempt` has no ranks. `part` is as History::WhichPart gives it.
  void PrintVerdict(const AttemptRow& attempt, std::span<const Incident> incidents,
                    const std::string& part) const;
  void PrintVerdict(History& attempt, std::span<const Incident> incidents) const {
    PrintVerdict(attempt.row(), incidents, attempt.WhichPart());
  }

 private:
  std::string Styled(const char* code, const std::string& text) const;

  std::FILE* const file_;
  const bool colour_;
  const std::optional<Home> home_;
};

}  // namespace gradwatch::daemon

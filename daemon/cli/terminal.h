#pragma once

#include <cstdio>
#include <optional>
#include <span>
#include <string>

#include "daemon/incidents/incident.h"
#include "daemon/store/reader.h"
#include "daemon/views/evidence.h"

namespace gradwatch::daemon {

// Writes for a person, in colour only if `file` is a terminal and NO_COLOR is not set.
class Terminal {
 public:
  // With `data_flags`, from FlagsOf, an incident ends in the command that explains it.
  explicit Terminal(std::FILE* file, std::optional<std::string> data_flags = std::nullopt);

  void Print(const std::string& text) const;
  void PrintIncident(const Incident& incident) const;
  void PrintTable(const Table& table) const;
  // For a log, `attempt` has no ranks.
  void PrintVerdict(const AttemptRow& attempt, std::span<const Incident> incidents) const;

 private:
  std::string Styled(const char* code, const std::string& text) const;

  std::FILE* const file_;
  const bool colour_;
  const std::optional<std::string> data_flags_;
};

}  // namespace gradwatch::daemon

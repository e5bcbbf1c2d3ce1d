#pragma once

#include <cstdio>
#include <span>
#include <string>

#include "daemon/rules/incident.h"
#include "daemon/store/reader.h"

namespace gradwatch::daemon {

// Writes for a person, in colour only if `file` is a terminal and NO_COLOR is not set.
class Terminal {
 public:
  explicit Terminal(std::FILE* file);

  void Print(const std::string& text) const;
  void PrintIncident(const Incident& incident) const;
  void PrintVerdict(const AttemptRow& attempt, std::span<const Incident> incidents) const;

 private:
  std::string Styled(const char* code, const std::string& text) const;

  std::FILE* const file_;
  const bool colour_;
};

}  // namespace gradwatch::daemon

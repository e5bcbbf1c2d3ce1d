#pragma once

#include <cmath>
#include <map>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "daemon/incidents/engine.h"

namespace gradwatch::daemon {

// A key of the config file. Its rule defines it, and deploy/gradwatch.yml describes it.
struct Setting {
  std::string_view key;
  double by_default;
  double above = 0;
  double at_most = INFINITY;
  bool is_duration = false;  // In seconds, and written as "90s" or "2m".
};

// The objectives that a user can choose, in the order of Objective.
inline constexpr std::string_view kObjectiveNames[] = {"minimize", "other"};

inline Objective ObjectiveNamed(std::string_view name) {
  const std::optional<int> position = FromName<int>(kObjectiveNames, name);
  return position ? static_cast<Objective>(*position + 1) : Objective::kUnknown;
}

// One of the config file's rules on the job's own scalars.
struct ScalarLimit {
  std::string name;  // Or a glob.
  std::optional<double> above;
  std::optional<double> below;
  std::optional<double> jump;
  Severity severity = Severity::kWarning;

  bool operator==(const ScalarLimit&) const = default;
};

// What the rules have been told, for one job.
struct Settings {
  std::map<std::string, double, std::less<>> numbers;  // By key. The rest have their defaults.
  Overrides overrides;
  std::vector<std::string> silenced_tensors;  // Globs.
  Objective objective = Objective::kUnknown;
  std::vector<ScalarLimit> scalars;

  double operator[](const Setting& setting) const {
    const auto given = numbers.find(setting.key);
    return given == numbers.end() ? setting.by_default : given->second;
  }

  bool Silences(const std::string& tensor) const;
};

}  // namespace gradwatch::daemon

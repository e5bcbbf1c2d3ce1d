#include "daemon/rules/config.h"

#include <yaml-cpp/yaml.h>

#include <algorithm>
#include <cerrno>
#include <cmath>
#include <fstream>
#include <system_error>

#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "base/names.h"
#include "base/text.h"
#include "base/units.h"
#include "daemon/rules/rules.h"

namespace gradwatch::daemon {
namespace {

// yaml-cpp reports by exception, so this file does too, up to Parse.
[[noreturn]] void Refuse(const YAML::Node& node, const std::string& why) {
  throw YAML::Exception(node.Mark(), why);
}

std::string TextOf(const YAML::Node& node, const YAML::Node& key) {
  if (!node.IsScalar()) Refuse(key, key.Scalar() + " needs a single value");
  return node.Scalar();
}

template <class Enum>
Enum Named(const YAML::Node& node, std::span<const std::string_view> names, const char* what) {
  if (const std::optional<Enum> value = FromName<Enum>(names, node.Scalar())) return *value;
  Refuse(node, NoSuch(what, node.Scalar(), {names.begin(), names.end()}));
}

// Calls `visit` for each entry of a mapping, which may be empty.
template <class Visit>
void ForEachEntry(const YAML::Node& map, Visit visit) {
  if (!map.IsMap() && !map.IsNull()) Refuse(map, "expected lines of the form 'key: value'");
  std::set<std::string> seen;
  for (const auto& entry : map) {
    if (!seen.insert(entry.first.Scalar()).second) {
      Refuse(entry.first, entry.first.Scalar() + " is given twice");
    }
    visit(entry.first, entry.second);
  }
}

const YAML::Node& ListOf(const YAML::Node& node, const YAML::Node& key) {
  if (!node.IsSequence() && !node.IsNull())
    Refuse(key, key.Scalar() + " needs a list, such as [a, b]");
  return node;
}

double NumberOf(const Setting& setting, const YAML::Node& key, const YAML::Node& value) {
  const std::string text = TextOf(value, key);
  if (setting.is_duration) {
    const absl::StatusOr<Seconds> seconds = ParseSeconds(text);
    if (seconds.ok()) return *seconds;
    Refuse(key, absl::StrCat(key.Scalar(), " must be ", seconds.status().message()));
  }
  double number = 0;
  if (absl::SimpleAtod(text, &number) && number > setting.above && number <= setting.at_most) {
    return number;
  }
  Refuse(key, absl::StrCat(
                  key.Scalar(), " must be a number above ", setting.above,
                  std::isinf(setting.at_most) ? "" : absl::StrCat(" and at most ", setting.at_most),
                  ", not '", text, "'"));
}

void SetNumber(const YAML::Node& key, const YAML::Node& value, Settings& settings) {
  std::set<std::string_view> known = {"severity",  "silence", "silence_tensors",
                                      "objective", "scalars", "jobs"};
  for (const auto entry : kRules) {
    for (const Setting& setting : entry().settings) {
      known.insert(setting.key);
      if (setting.key != key.Scalar()) continue;
      settings.numbers[key.Scalar()] = NumberOf(setting, key, value);
      return;
    }
  }
  Refuse(key, NoSuch("setting", key.Scalar(), known));
}

ScalarLimit LimitOf(const YAML::Node& entry) {
  ScalarLimit limit;
  ForEachEntry(entry, [&](const YAML::Node& key, const YAML::Node& value) {
    const std::string& name = key.Scalar();
    const auto finite = [&] {
      double number = 0;
      if (absl::SimpleAtod(TextOf(value, key), &number) && std::isfinite(number)) return number;
      Refuse(key, absl::StrCat(name, " must be a number, not '", value.Scalar(), "'"));
    };
    if (name == "name") {
      limit.name = Printable(TextOf(value, key));
    } else if (name == "above" || name == "below") {
      (name == "above" ? limit.above : limit.below) = finite();
    } else if (name == "jump") {
      limit.jump = NumberOf({.above = 1}, key, value);
    } else if (name == "severity") {
      TextOf(value, key);
      limit.severity = Named<Severity>(value, kSeverityNames, "severity");
    } else {
      Refuse(key, NoSuch("key", name, {"name", "above", "below", "jump", "severity"}));
    }
  });
  if (limit.name.empty() || !(limit.above || limit.below || limit.jump)) {
    Refuse(entry, "a rule on a scalar needs a name, and one of above, below and jump");
  }
  if (limit.above && limit.below && *limit.below > *limit.above) {
    Refuse(entry, "every value would break this rule: below is larger than above");
  }
  return limit;
}

void SetScalars(const YAML::Node& key, const YAML::Node& value, Settings& settings) {
  constexpr size_t kMaxRules = 64;
  if (ListOf(value, key).size() > kMaxRules) {
    Refuse(key, absl::StrCat("scalars can have at most ", kMaxRules, " rules"));
  }
  settings.scalars.clear();
  for (const auto& entry : value) {
    ScalarLimit limit = LimitOf(entry);
    if (std::ranges::count(settings.scalars, limit) > 0) Refuse(entry, "this rule is given twice");
    settings.scalars.push_back(std::move(limit));
  }
}

void Set(const YAML::Node& key, const YAML::Node& value, Settings& settings) {
  if (key.Scalar() == "severity") {
    ForEachEntry(value, [&](const YAML::Node& kind, const YAML::Node& severity) {
      TextOf(severity, kind);
      settings.overrides
          .severities[Named<IncidentKind>(kind, kIncidentKindNames, "incident kind")] =
          Named<Severity>(severity, kSeverityNames, "severity");
    });
  } else if (key.Scalar() == "silence") {
    settings.overrides.silenced.clear();
    for (const auto& kind : ListOf(value, key)) {
      settings.overrides.silenced.insert(
          Named<IncidentKind>(kind, kIncidentKindNames, "incident kind"));
    }
  } else if (key.Scalar() == "silence_tensors") {
    settings.silenced_tensors.clear();
    for (const auto& glob : ListOf(value, key))
      settings.silenced_tensors.push_back(TextOf(glob, key));
  } else if (key.Scalar() == "objective") {
    settings.objective = ObjectiveNamed(TextOf(value, key));
    Named<int>(value, kObjectiveNames, "objective");  // Refuses any other.
  } else if (key.Scalar() == "scalars") {
    SetScalars(key, value, settings);
  } else if (key.Scalar() == "jobs") {
    Refuse(key, "jobs belongs at the top level");
  } else {
    SetNumber(key, value, settings);
  }
}

}  // namespace

bool Settings::Silences(const std::string& tensor) const {
  return std::any_of(silenced_tensors.begin(), silenced_tensors.end(),
                     [&](const std::string& glob) { return MatchesGlob(glob, tensor); });
}

absl::StatusOr<Config> Config::Load(const std::string& path) {
  if (path.empty()) return Config();
  std::ifstream file(path);
  std::string text(kMaxBytes + 1, '\0');
  file.read(text.data(), static_cast<std::streamsize>(text.size()));
  if (!file.eof()) {
    const std::string why =
        file ? "it is larger than 1 MiB" : std::generic_category().message(errno);
    return absl::InvalidArgumentError(absl::StrCat("cannot read ", path, ": ", why));
  }
  text.resize(file.gcount());
  return Parse(text, path);
}

absl::StatusOr<Config> Config::Parse(const std::string& text, const std::string& name) {
  try {
    Config config;
    YAML::Node jobs;
    ForEachEntry(YAML::Load(text), [&](const YAML::Node& key, const YAML::Node& value) {
      if (key.Scalar() == "jobs") {
        jobs.reset(value);
      } else {
        Set(key, value, config.common_);
      }
    });
    ForEachEntry(jobs, [&](const YAML::Node& glob, const YAML::Node& changes) {
      Settings& settings = config.jobs_.emplace_back(glob.Scalar(), config.common_).second;
      ForEachEntry(changes, [&](const YAML::Node& key, const YAML::Node& value) {
        Set(key, value, settings);
      });
    });
    return config;
  } catch (const YAML::Exception& error) {
    return absl::InvalidArgumentError(
        absl::StrCat(name, ", line ", error.mark.line + 1, ": ", error.msg));
  }
}

const Settings& Config::For(const std::string& job) const {
  for (const auto& [glob, settings] : jobs_) {
    if (MatchesGlob(glob, job)) return settings;
  }
  return common_;
}

void Config::SetForAllJobs(const std::string& key, double value) {
  common_.numbers[key] = value;
  for (auto& [glob, settings] : jobs_) settings.numbers[key] = value;
}

}  // namespace gradwatch::daemon

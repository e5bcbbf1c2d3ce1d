// The one place that decides which steps' weights can be trusted, in an attempt and along its line.
#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "daemon/incidents/incident.h"

namespace gradwatch::daemon {

// What an attempt has inherited from the attempts that it descends from. It is cheap to copy.
class Past {
 public:
  // Returns the past of a new attempt that goes on after the step `at` of `attempt`. This object is
  // the past of `attempt`, and `own` are that attempt's incidents.
  Past Extend(std::string attempt, std::span<const Incident> own, Point at) const;

  // The harms that stood at that step, and the warnings that were `open` or had only just ended.
  // Their sequences are the heir's.
  std::span<const Incident> incidents() const;

  // The inherited incidents that no incident in `own` carries on, followed by `own`.
  std::vector<Incident> With(std::span<const Incident> own) const;

  // Gives a point its attempt, and its number if that is known.
  SafeStep Name(Point point) const;

 private:
  struct Generation;

  std::shared_ptr<const Generation> latest_;
};

// Reads the past, which may be slow, so it is called only when needed. May be null.
using PastSource = std::function<Past()>;

// The incident with which an attempt takes up an inherited one, at its step `first`. It has no id.
Incident CarriedOn(const Incident& inherited, Point first);

// The safe step lies before the earliest harm that has not been seen to heal, and before the
// warnings that led up to a critical one. Empty if no harm stands, so all steps are safe.
// `incidents` are from Past::With.
enum class Doubts { kCount, kAside };
std::optional<Point> SafePointOf(std::span<const Incident> incidents, Doubts doubts);

// The earliest that the safe step could become through these incidents, if harm were to begin at
// `now` or later.
int64_t ReachOf(std::span<const Incident> incidents, int64_t now);

// Sets each incident's `safe`: the step before the incident, unless the attempt's safe step is
// earlier. Also sets the fields that depend on other incidents: `after_harm`, `precursors` and
// `shared_note`.
void MarkSafeSteps(std::span<Incident> incidents, const PastSource& past);

}  // namespace gradwatch::daemon

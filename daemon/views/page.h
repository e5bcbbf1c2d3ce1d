// The page: one HTML file with its data in it, and the same data for the live page's script.
#pragma once

#include <span>
#include <string>
#include <vector>

#include "daemon/store/stores.h"
#include "daemon/views/columns.h"
#include "daemon/views/curves.h"

namespace gradwatch::daemon {

inline constexpr size_t kMaxOverlays = 3;  // The other attempts whose curves a report has.

// `history` is null if nothing has reported. `all` are listed beside it. A report has the curves of
// some of those, which a live page fetches.
enum class PageIs { kLive, kReport };
std::string RenderPage(Stores& stores, History* history, std::span<History* const> all,
                       PageIs kind);

// As JSON. With no columns, it has only the curves.
std::string RenderPageData(Stores& stores, History* history, std::span<History* const> all,
                           Stretch stretch);

// The report of a log: its last attempt, with the others to overlay. A `doubt` takes the place of
// the verdicts.
struct LoggedAttempt {
  AttemptRow row;
  std::vector<Incident> incidents;
  Curves curves;
};
std::string RenderLogPage(std::span<const LoggedAttempt> attempts, const std::string& doubt);

}  // namespace gradwatch::daemon

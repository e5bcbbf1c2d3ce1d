#pragma once

#include <string>

#include "daemon/incidents/incident.h"

namespace gradwatch::daemon {

// Where the reader of an incident finds out more.
struct Home {
  static constexpr size_t kMaxUrlBytes = 512;

  std::string data_flags;  // They select the data, each after a space.
  bool archived = false;   // Those flags name an archive, which any machine can read.
  std::string host;        // The daemon's.
  std::string page;        // A URL with no query. Empty if there is no page.
  std::string docs;        // The URL of the docs folder. May be empty.

  // "gradwatch explain k3f9x2 --data /var/lib/gradwatch". A short one has the start of the id.
  std::string Command(const Incident& incident, bool is_short = false) const;

  // That command, for a reader on another machine.
  std::string Details(const Incident& incident) const;

  // To the attempt's page, or empty.
  std::string Link(const Incident& incident) const;
};

}  // namespace gradwatch::daemon

#pragma once

#include <string>

#include "daemon/cli/commands.h"
#include "daemon/ingest/server.h"
#include "daemon/rules/config.h"
#include "daemon/serve/http.h"

namespace gradwatch::daemon {

// $XDG_STATE_HOME/gradwatch or, if that is on a network file system, a folder in PrivateFolder().
absl::StatusOr<std::string> DefaultDataFolder();

// The token in a file, without the white space around it. With no path, none.
absl::StatusOr<std::string> ReadToken(const std::string& path);

// The HTTP server's options, apart from the data folder and the flags that select that folder.
absl::StatusOr<HttpServer::Options> HttpOptionsOf(const ServeOptions& options);

// The daemon's flags, with their defaults filled in and their files read.
struct CheckedOptions {
  IngestServer::Options ingest;
  HttpServer::Options http;
  Config config;
  Seconds linger = 0;

  static absl::StatusOr<CheckedOptions> From(const ServeOptions& options);
};

}  // namespace gradwatch::daemon

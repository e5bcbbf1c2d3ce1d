// The commands of the `gradwatch` binary, and their options as main.cc parses them.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "daemon/ingest/server.h"
#include "daemon/replay/columns.h"
#include "daemon/store/store.h"

namespace gradwatch::daemon {

inline constexpr char kDefaultHttp[] = "127.0.0.1:19470";

// An empty string means the default.
struct ServeOptions {
  std::string listen;
  std::string socket_mode;
  std::string listen_tls;
  bool listen_insecure = false;
  uint64_t max_bytes_per_second = kDefaultBytesPerSecond;

  std::string http;
  std::string http_tls;
  std::string token_file;
  bool metrics_only = false;

  std::vector<std::string> alertmanagers;
  std::vector<std::string> webhooks;
  std::string page_url;
  std::string docs_url;
  std::string on_incident;
  std::optional<Seconds> linger;

  std::string data;
  std::string archive;
  std::string config;
  std::optional<Seconds> stall_after;
  uint64_t max_store_bytes = kDefaultStoreBytes;
};

struct StopOptions {
  std::string on;  // A severity. Empty for never.
  int status = kStopStatus;
};

struct AttachOptions {
  bool on = false;
  std::vector<std::string> options;  // Each is NAME=VALUE.
};

// Which stored data a command reads.
struct Selection {
  std::vector<std::string> data;
  std::vector<std::string> from;
  std::string token_file;
  std::string archive;
  std::string owner;  // In an archive, the default is this user.
  std::string job;
  std::string attempt;
};

struct ExportOptions {
  std::string format = "csv";
  std::string output;
  bool tensors = false;
  bool per_rank = false;
  bool histograms = false;
  bool updates = false;
  bool attempts = false;
  bool scalars = false;
  bool notes = false;
  std::optional<uint32_t> rank;
  std::string kind;  // Empty for all.
  std::vector<std::string> globs;
  int64_t from_step = INT64_MIN;
  int64_t to_step = INT64_MAX;
  int64_t summary_steps = 0;  // Summarizes each run of this many steps.
};

struct ShowOptions {
  std::optional<int64_t> step;
  std::optional<uint32_t> rank;
  std::string kind = "grad";
  std::vector<std::string> globs;
  std::string sort = "order";
  size_t depth = 0;
};

struct ReplayOptions {
  std::string file;
  std::string config;
  std::string job;
  ColumnChoice columns;
  std::string objective;
  bool rows = false;
  std::string report;
};

absl::Status Serve(const ServeOptions& options);

// Returns the command's exit status.
absl::StatusOr<int> Run(ServeOptions options, const StopOptions& stop, const AttachOptions& attach,
                        bool resume, const std::vector<std::string>& command);

// Of `options`, it takes those for HTTP.
absl::Status View(const Selection& selection, const ServeOptions& options);

absl::Status ListIncidents(const Selection& selection, bool json);
absl::Status Explain(const Selection& selection, const std::string& id);
// Returns the exit status.
int PrintCheckpoint(const Selection& selection);
// Returns whether the runs are equal.
absl::StatusOr<bool> Diff(const Selection& selection, const std::string& a, const std::string& b,
                          bool json);
absl::Status Show(const Selection& selection, const ShowOptions& options);
absl::Status WriteReport(const Selection& selection, const std::string& output);
absl::Status Replay(const ReplayOptions& options, bool json);
absl::Status Export(const Selection& selection, ExportOptions options);

}  // namespace gradwatch::daemon

// The commands of the `gradwatch` binary, and their options as main.cc parses them.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "daemon/store/store.h"

namespace gradwatch::daemon {

inline constexpr char kDefaultHttp[] = "127.0.0.1:19470";

// $XDG_STATE_HOME/gradwatch.
std::string DefaultDataFolder();

// An empty string means the default.
struct ServeOptions {
  std::string listen;
  std::string http;
  std::string data;
  uint64_t max_store_bytes = kDefaultStoreBytes;
};

// Which stored data a command reads.
struct Selection {
  std::vector<std::string> data;
  std::string job;
  std::string attempt;
};

struct ExportOptions {
  std::string format = "csv";
  std::string output;
  bool tensors = false;
  bool per_rank = false;
  bool histograms = false;
};

absl::Status Serve(const ServeOptions& options);

// Returns the command's exit status.
absl::StatusOr<int> Run(ServeOptions options, const std::vector<std::string>& command);

absl::Status ListIncidents(const Selection& selection, bool json);
absl::Status Export(const Selection& selection, const ExportOptions& options);

}  // namespace gradwatch::daemon

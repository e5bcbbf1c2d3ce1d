#pragma once

#include <cstdlib>
#include <filesystem>
#include <memory>
#include <string>

#include "daemon/ingest/server.h"
#include "daemon/live/node.h"
#include "daemon/serve/metrics.h"
#include "daemon/store/stores.h"

namespace gradwatch::testing {

class TemporaryFolder {
 public:
  explicit TemporaryFolder(const std::string& parent) : path_(parent + "/gw-XXXXXX") {
    if (mkdtemp(path_.data()) == nullptr) std::abort();
  }
  TemporaryFolder() : TemporaryFolder("/tmp") {}
  TemporaryFolder(const TemporaryFolder&) = delete;
  ~TemporaryFolder() { std::filesystem::remove_all(path_); }

  const std::string& path() const { return path_; }

 private:
  std::string path_;
};

inline std::unique_ptr<daemon::Node> OpenNode(const std::string& folder,
                                              uint64_t max_bytes = daemon::kDefaultStoreBytes) {
  return std::make_unique<daemon::Node>(
      daemon::Store::Open(folder, max_bytes).value(), daemon::Config(),
      [](const daemon::Incident&, bool) {}, 0);
}

inline bool Shows(const daemon::Node& node, const std::string& line, Seconds now = 0) {
  return daemon::RenderMetrics(node, now).find("\ngradwatch_" + line + "\n") != std::string::npos;
}

// What a store has of its last attempt.
struct Stored {
  explicit Stored(const std::string& folder)
      : stores(daemon::Stores::Open({folder}).value()),
        history(*stores->attempts().back()),
        incidents(history.Incidents()) {
    history.ForEachStep([&](const daemon::StepRow& step, Applied) { steps.push_back(step); });
  }

  std::unique_ptr<daemon::Stores> stores;
  daemon::History& history;
  std::vector<daemon::Incident> incidents;
  std::vector<daemon::StepRow> steps;
};

// A daemon in this process, on a socket of its own.
struct LiveDaemon {
  TemporaryFolder folder;
  Address address{.path = folder.path() + "/socket"};
  std::unique_ptr<daemon::Node> node = OpenNode(folder.path());
  std::unique_ptr<daemon::IngestServer> server =
      daemon::IngestServer::Start({.address = address}, *node).value();
};

}  // namespace gradwatch::testing

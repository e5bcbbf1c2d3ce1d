#pragma once

#include <memory>
#include <string>
#include <utility>

#include "daemon/live/node.h"

namespace gradwatch::daemon {

// The daemon's own store, through a connection of its own, so that reading never holds up ingest.
// Once the store has stopped, the daemon's memory answers.
class OwnSource final : public StoreSource {
 public:
  explicit OwnSource(const Node& node) : node_(node) {}

  static Stores::Source Of(const Node& node) {
    return {node.store_path(), [&node] { return std::make_unique<OwnSource>(node); }};
  }

  absl::Status Ask(const Question& question, const Arguments& arguments,
                   const Visit& visit) override {
    if (node_.AskInMemory(question, arguments, visit)) return absl::OkStatus();
    if (!file_) {
      auto opened = OpenFileSource(node_.store_path());
      if (!opened.ok()) return opened.status();
      file_ = *std::move(opened);
    }
    return file_->Ask(question, arguments, visit);
  }

 private:
  const Node& node_;
  std::unique_ptr<StoreSource> file_;
};

}  // namespace gradwatch::daemon

#pragma once

#include <deque>
#include <optional>
#include <string>
#include <vector>

#include "proto/records.h"

namespace gradwatch::shim {

// Which checkpoints a trainer's rotation must spare. The daemon says which are safe, and which of
// those no finding can reach back to. Two are spared: the newest of the settled ones, and the
// oldest that will settle next. While the weights are harmed, every safe one is.
//
// The Rank owns it, and calls it under its lock. It knows of kMaxCheckpoints at most.
class Rotation {
 public:
  void Hear(Keep keep) { keep_ = std::move(keep); }

  // A new checkpoint counts as recent until the daemon has judged it.
  void Add(const std::string& path);

  // Only this tells that a URL has gone.
  void NoteDeleted(const std::string& path);

  bool Spares(const std::string& path) const;

  // Moves a spared checkpoint into `folder`, under a new name, which it returns.
  std::optional<std::string> SetAside(const std::string& path, const std::string& folder);

  // The checkpoints that any attempt of this line has set aside, and that are no longer spared.
  std::vector<std::string> Released() const;

 private:
  bool IsFirstLeft(const std::vector<std::string>& paths, const std::string& path) const;

  Keep keep_;  // Settled ones are newest first, and recent ones oldest first.
  std::deque<std::string> deleted_;
};

}  // namespace gradwatch::shim

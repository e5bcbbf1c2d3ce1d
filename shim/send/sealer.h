#pragma once

#include <chrono>
#include <memory>
#include <string>

#include "proto/records.h"
#include "shim/send/mailbox.h"

namespace gradwatch::shim {

// Seals a rank's checkpoints once they are complete, and posts each seal. It looks at the files on
// a thread of its own, which starts with the first checkpoint, and is left behind if it hangs.
class Sealer {
 public:
  // Each of these ranks lists all of a checkpoint's files, which thousands of ranks must not do.
  static constexpr uint32_t kSealingRanks = 16;
  // So that a quick loop does not save over a small file before it has been seen.
  static constexpr std::chrono::milliseconds kHeadStart{20};

  // With `has_peers`, other ranks may still be writing when this one declares a checkpoint.
  Sealer(Mailbox& mailbox, bool has_peers);
  ~Sealer();

  // Waits for kHeadStart at most. A checkpoint that is `held` is not complete before Release.
  void Add(Checkpoint checkpoint, bool held);
  void Release(const std::string& path);

  // Every rank had come to this step's vote by `time`, and so had left any save before it.
  void NoteVote(uint64_t sequence, double time);

  // Gives the saves that are still under way a second. Nothing is posted afterwards.
  void Close();

 private:
  struct State;

  const std::shared_ptr<State> state_;
};

}  // namespace gradwatch::shim

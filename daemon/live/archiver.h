#pragma once

#include <cstddef>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <thread>
#include <utility>

#include "daemon/archive/bucket.h"
#include "daemon/live/node.h"

namespace gradwatch::daemon {

// Keeps the archive up to date with a Node's attempts. The main thread says what is due, and never
// waits for the thread that writes. What is owed is noted in the data folder, for the next daemon.
class Archiver {
 public:
  static constexpr char kOwedFolder[] = "unarchived";
  static constexpr size_t kMaxOwed = 1024;    // Attempts.
  static constexpr Seconds kNewsEvery = 0.5;  // For a checkpoint, an incident or the end.
  static constexpr Seconds kStepsEvery = 20;
  static constexpr Seconds kLongestRetry = 10;

  // The thread may be stuck in a file system for good, so it shares the Node.
  Archiver(std::unique_ptr<Bucket> bucket, std::shared_ptr<const Node> node);
  ~Archiver();

  void Tick(Seconds now);

  // The job may be killed at any moment from now on.
  void NoteToldToStop(Seconds now) { told_to_stop_at_ = now; }

  // This node speaks for the incident, so it archives the steps around it.
  void NoteReported(const Incident& incident);

  // Writes each attempt for the last time.
  void Finish();
  bool idle() const;

 private:
  using Key = std::pair<std::string, std::string>;  // A job and an attempt.
  struct Shared;

  // What has been asked for.
  struct Seen {
    uint64_t revision = 0;
    uint64_t of_incidents = 0;
    uint64_t news = 0;
    double updated = 0;
    Seconds asked_at = 0;
    bool owes_steps = false;  // The steps just after the news, which show that a save was left.
  };

  std::shared_ptr<Shared> shared_;
  std::thread thread_;
  std::map<Key, Seen> seen_;
  Seconds ticked_at_ = 0;
  std::optional<Seconds> told_to_stop_at_;
};

}  // namespace gradwatch::daemon

#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "base/clock.h"
#include "proto/records.h"

namespace gradwatch::daemon {

// What the daemon knows of one rank. Only the Roster's owner writes to it.
struct Rank {
  // Where an entry of the rank's catalog stands in the Roster.
  struct Place {
    uint32_t tensor;
    uint32_t piece;  // Equal for copies.
    uint32_t name_hash;
  };

  uint32_t number = 0;
  std::string host;
  std::string device;
  uint32_t pid = 0;
  std::vector<TensorInfo> catalog;
  std::vector<Place> places;
  bool has_own_gradients = false;

  uint64_t next_sequence = 0;  // Steps before this are duplicates.
  uint64_t dropped = 0;
  std::optional<Goodbye> goodbye;

  uint64_t stream = 0;     // The id of its open stream, or 0.
  Seconds last_heard = 0;  // When the rank was last heard, or its stream ended.
  std::optional<Heartbeat> heartbeat;
  Seconds last_progress = 0;
  // After a restart or a pause of the daemon, the two times above only say when that was.
  bool heard_since_reset = false;
  bool moved_since_reset = false;

  // Longer than a shim takes to reconnect.
  static constexpr Seconds kLostAfterClose = 3;
  // A dead process's stream stays open while its forked children live.
  static constexpr Seconds kLostAfterSilence = 60;

  const Crash* crash() const { return goodbye && goodbye->crash ? &*goodbye->crash : nullptr; }

  bool Lost(Seconds now) const {
    return !goodbye && now - last_heard > (stream == 0 ? kLostAfterClose : kLostAfterSilence);
  }
};

// What `gradwatch run` knows of the command that it started.
struct Launch {
  bool told_to_stop = false;  // It was sent a signal to end, as on preemption or by Ctrl-C.
  bool stopped = false;       // By `run` itself, for an incident.
  std::string failure;        // Such as "exited with status 1". Empty if it has not failed.
  std::string name;         // Identifies the job's attempts until one has reported the job's name.
  std::string owner;        // Of every job that it starts.
  bool resumes = false;     // With --resume.
  std::string resume_from;  // The checkpoint that its next attempt should load.
};

// An attempt's ranks and tensors. Ranks may list their tensors in any order, so a tensor's id here
// is given by its kind and name. Ranks keep their address for as long as the Roster lives.
class Roster {
 public:
  explicit Roster(uint32_t world_size = 0) : world_size_(world_size) {}

  Rank& Join(uint32_t number) {
    Rank& rank = ranks_[number];
    rank.number = number;
    return rank;
  }

  void AddTensor(Rank& rank, TensorInfo tensor) {
    const auto [id, is_new] = ids_.try_emplace({tensor.kind, tensor.name}, tensors_.size());
    if (is_new) tensors_.push_back(tensor);
    const auto piece = pieces_.try_emplace({id->second, tensor.owner}, pieces_.size()).first;
    rank.places.push_back(
        {id->second, piece->second,
         static_cast<uint32_t>(StableHash(tensor.name)) + static_cast<uint32_t>(tensor.kind)});
    rank.has_own_gradients |= tensor.kind == Kind::kLocalGrad;
    rank.catalog.push_back(std::move(tensor));
  }

  std::optional<uint32_t> Find(Kind kind, const std::string& name) const {
    const auto id = ids_.find({kind, name});
    return id == ids_.end() ? std::nullopt : std::optional(id->second);
  }

  std::map<uint32_t, Rank>& ranks() { return ranks_; }
  const std::map<uint32_t, Rank>& ranks() const { return ranks_; }
  const std::vector<TensorInfo>& tensors() const { return tensors_; }
  size_t pieces() const { return pieces_.size(); }
  uint32_t world_size() const { return world_size_; }
  // Whether the job has ranks that report to other daemons.
  bool is_part() const { return ranks_.size() < world_size_; }

  const Launch& launch() const { return launch_; }
  void set_launch(Launch launch) { launch_ = std::move(launch); }

 private:
  Launch launch_;
  uint32_t world_size_;
  std::map<uint32_t, Rank> ranks_;
  std::vector<TensorInfo> tensors_;
  std::map<std::pair<Kind, std::string>, uint32_t> ids_;
  std::map<std::pair<uint32_t, uint32_t>, uint32_t> pieces_;
};

}  // namespace gradwatch::daemon

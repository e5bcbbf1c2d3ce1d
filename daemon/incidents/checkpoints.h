// From the safe step to the files that hold it.
#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "daemon/incidents/safe_step.h"

namespace gradwatch::daemon {

// A slow divergence may take this many steps to show in the loss.
inline constexpr int64_t kStepsToShow = 25;

// A declared checkpoint. It always has its `sequence`.
struct Save : Checkpoint {
  bool replaced = false;  // A later attempt has declared its path.
};

// One attempt of a line.
struct Link {
  std::vector<Save> saves;  // By sequence. Of equals, the first to be declared is the last.
  std::vector<Incident> incidents;
  Past past;
  int64_t last = -1;  // The sequence of the last step that was judged.
  uint32_t world_size = 1;
  bool ended_cleanly = false;
  std::optional<int64_t> suspect;  // What came after it may yet turn out to be harmed.
  int64_t resumed_after = -1;      // A sequence of the next link.
  // The first step at which a checkpoint may have been declared on a node whose record is not
  // here. It counts only if `saves` is empty.
  std::optional<int64_t> saved_elsewhere = {};

  // Takes in one more word on a checkpoint. Returns its place.
  Save& Add(const Checkpoint& checkpoint);
};

// An attempt, and then those that it is proven to descend from.
struct Line {
  std::vector<std::shared_ptr<const Link>> links;
  std::string unknown;  // Why it may go further back than this, if it may.
};

// What is at a checkpoint's path now.
enum class Condition : uint8_t {
  kIntact,
  kUnchecked,  // It has no seal, or cannot be looked at from here.
  kMissing,
  kChanged,
  kUnfinished,
  kNeverSealed,  // It looks complete, but its rank ended before it could say so.
  kBeingChecked,
};
using Inspect = std::function<Condition(const Checkpoint&)>;

struct Choice {
  std::optional<NamedCheckpoint> checkpoint;  // The newest that is known to be safe and there.
  std::string doubt;                          // Why a newer one may be, if one may.
  std::string passed_over;  // The newest safe one that is no longer as it was saved, and why.
  bool pending = false;     // Its files are still being looked at.
};

// Of the checkpoints up to the sequence `limit`.
Choice ChooseCheckpoint(const Line& line, const Inspect& inspect, int64_t limit = INT64_MAX);

// The safe one that was last declared at this path, with its sequence as the first link counts.
std::optional<Checkpoint> LatestAt(const Line& line, const std::string& path);

// For a trainer's rotation. No later finding can give a safe step before the sequence `horizon`.
Keep WhatToKeep(const Line& line, int64_t horizon);

// Gives a checkpoint to each incident that may need one. `choose` gets its safe step's sequence.
using CheckpointSource = std::function<Choice(int64_t)>;
void NameCheckpoint(std::span<Incident> incidents, const CheckpointSource& choose);

}  // namespace gradwatch::daemon

// Where things lie in an archive. Under OWNER/JOB/ATTEMPT/ there are:
//
//   heads/HEAD              Each node's latest word: its ranks, incidents, checkpoints and last
//   steps,
//                           and the list of its objects. A new head replaces the last under a new
//                           name.
//   nodes/NODE/steps-N      Job-wide values. Only rank 0's node has these.
//   nodes/NODE/hashes-N     For `diff`. A few nodes have this and the next four.
//   nodes/NODE/scalars-N    The job's own numbers,
//   nodes/NODE/notes-N      and its notes.
//   nodes/NODE/weights      Readings of the weights at the start and at the latest checkpoints.
//   nodes/NODE/history      Each tensor's values, in steps spread over the attempt.
//   nodes/NODE/flight-ID    The same around an incident. The origin's node has this too.
//   nodes/NODE/tensors      The names of those tensors.
//   claims/EPISODE/CLAIM    Empty. With these the nodes settle which one reports an incident.
//
// The empty OWNER/NAME/~~JOB says that `gradwatch run` knew JOB as NAME.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "daemon/store/attempt_row.h"

namespace gradwatch::daemon {

// A user's name as one part of a key. It has only letters, digits, "-", "_", "." and "~".
std::string KeyPart(std::string_view name);

// "OWNER/JOB/ATTEMPT". A job whose owner is not known is taken to be this user's.
std::string FolderOf(const AttemptRow& attempt);

// What tells this node's part of the attempt from the others'.
std::string NodeOf(const AttemptRow& attempt);

inline constexpr std::string_view kAliasPrefix = "~~";

// What a head's name says. From the names alone, a reader chooses the few heads that it must read.
struct HeadName {
  static constexpr int64_t kAllSafe = INT64_MAX;

  std::vector<uint32_t> ranks;
  std::string node;
  int64_t serial = 0;  // Rises with each of the node's heads.
  int64_t heard = 0;   // In seconds since 1970.
  int64_t next_sequence = 0;
  int64_t saves = 0;
  int64_t safe = kAllSafe;  // The sequence of the node's own safe step.
  int64_t severity = 0;     // Of its worst incident, and then that incident's Precedence.
  int64_t claim = 0;
  int64_t has_tensors = 0;
  std::string story;  // Equal for nodes with the same end, incidents, descent and checkpoints.

  std::string Text() const;
  static std::optional<HeadName> Parse(const std::string& text);
};

}  // namespace gradwatch::daemon

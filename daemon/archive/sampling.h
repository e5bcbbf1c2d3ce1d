// Which of an attempt's nodes are read, and for which of the others they speak.
#pragma once

#include <cstdint>
#include <optional>
#include <vector>

#include "daemon/archive/keys.h"

namespace gradwatch::daemon {

// Whether two nodes have seen the same, and were heard about as recently. `latest` is the time of
// the attempt's latest head.
bool TellsTheSame(const HeadName& a, const HeadName& b, int64_t latest);

// Positions in `heads`, with the most needed first. They have rank 0, each end of the record, the
// most checkpoints, the earliest harm, and the best claim to each story's origin. Reading `closely`
// adds the nodes that have tensors, or all nodes if they are few.
std::vector<size_t> ChooseHeads(const std::vector<HeadName>& heads, bool closely,
                                std::optional<uint32_t> with_rank, size_t most);

}  // namespace gradwatch::daemon

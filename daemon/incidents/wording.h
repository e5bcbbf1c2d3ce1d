// How incidents are put into words, for terminals, JSON and alerts alike.
#pragma once

#include <cstdint>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "daemon/incidents/incident.h"

namespace gradwatch::daemon {

// Ends the words on where a crash began.
inline constexpr char kRaisedByOthers[] = "; other ranks raised the same";

// Three or four significant digits, as people write them: 0.24, 960, 1e+20, NaN.
std::string Number(double value);

// A tensor's or a module's name, which may be as short as 1, set off from the sentence.
std::string Quoted(const std::string& name);

// "2026-12-29 10:27:52 UTC", from seconds since 1970.
std::string Date(double time);

// "1 step", "3 steps".
std::string Counted(uint64_t count, std::string_view noun);

// "rank 3", "ranks 0, 2 and 5", "ranks 0, 1, 2, 3 and 60 more".
std::string RankList(std::span<const uint32_t> ranks);

// "0-7, 12".
std::string RankRanges(std::span<const uint32_t> ranks);

// "all 16 ranks", or "8 of 16 ranks; missing: 8-15". `ranks` rise.
std::string Coverage(std::span<const uint32_t> ranks, uint32_t world_size);

// "overflow in llama-7b at step 4120", or
// "divergence in llama-7b from step 269 (raised at step 484, 03:12:09 UTC)".
std::string Headline(const Incident& incident);

// 'rank 3 on node-07, in the backward pass of module "blocks.11" (2 NaN; ...)'.
std::string Began(const Incident& incident);

// "row 3 of the batch: id=4417", or nothing.
std::string PlaceOf(const BatchPlace& place);

// What a rerun found, or nothing.
std::string Cause(const Incident& incident);

// Its `evidence`, with the spikes before it and the warnings that led up to it.
std::string Evidence(const Incident& incident);

// "the weights after step 41", or that no step is safe.
std::string Safe(const SafeStep& safe);

// What to do: "restart from step 41 or earlier, with a lower learning rate".
std::string Next(const Incident& incident);

// What every view says below the headline, in order. The last is Next.
struct Remark {
  std::string label;
  std::string text;
};
std::vector<Remark> LinesOf(const Incident& incident);

// All of it on one line.
std::string Message(const Incident& incident);

}  // namespace gradwatch::daemon

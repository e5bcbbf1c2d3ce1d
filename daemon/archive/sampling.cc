#include "daemon/archive/sampling.h"

#include <algorithm>
#include <numeric>
#include <tuple>

namespace gradwatch::daemon {

bool TellsTheSame(const HeadName& a, const HeadName& b, int64_t latest) {
  const auto has_lapsed = [&](const HeadName& head) {
    return static_cast<double>(head.heard) <
           static_cast<double>(latest) - AttemptRow::kHeardTogether;
  };
  return a.story == b.story && has_lapsed(a) == has_lapsed(b);
}

std::vector<size_t> ChooseHeads(const std::vector<HeadName>& heads, bool closely,
                                std::optional<uint32_t> with_rank, size_t most) {
  if (heads.empty()) return {};
  std::vector<size_t> order(heads.size());
  std::iota(order.begin(), order.end(), 0);
  std::ranges::stable_sort(order, {}, [&](size_t i) {
    return std::tuple(~heads[i].severity, heads[i].claim, ~heads[i].has_tensors);
  });
  std::vector<size_t> chosen;
  const auto take = [&](size_t i) {
    if (chosen.size() < most && std::ranges::count(chosen, i) == 0) chosen.push_back(i);
  };
  for (const uint32_t rank : {0U, with_rank.value_or(0)}) {
    for (const size_t i : order) {
      if (std::ranges::count(heads[i].ranks, rank) > 0) take(i);
    }
  }
  take(order.front());
  // Another node is read only if it has more than those that are chosen.
  const auto take_best = [&](auto worth) {
    const auto of = [&](size_t i) { return worth(heads[i]); };
    const size_t best = std::ranges::max(order, {}, of);
    if (of(best) > of(std::ranges::max(chosen, {}, of))) take(best);
  };
  take_best([](const HeadName& head) { return ~head.safe; });
  take_best([](const HeadName& head) { return head.saves; });
  take_best([](const HeadName& head) { return head.next_sequence; });

  const int64_t latest = std::ranges::max(heads, {}, &HeadName::heard).heard;
  std::vector<size_t> told;  // For each story, the node with the best claim.
  for (const size_t i : order) {
    const auto is_alike = [&](size_t other) {
      return TellsTheSame(heads[i], heads[other], latest);
    };
    if (told.size() == most || std::ranges::any_of(told, is_alike)) continue;
    told.push_back(i);
    if (heads[i].severity > 0 || std::ranges::none_of(chosen, is_alike)) take(i);
  }
  for (const size_t i : order) {
    if (closely && (heads[i].has_tensors != 0 || heads.size() <= most)) take(i);
  }
  return chosen;
}

}  // namespace gradwatch::daemon

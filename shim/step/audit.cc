#include "shim/step/audit.h"

#include <algorithm>
#include <set>
#include <tuple>
#include <vector>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"

namespace gradwatch::shim {
namespace {

bool IsProduct(const TensorInfo& tensor) {
  return tensor.kind == Kind::kAudited && !tensor.name.ends_with(" input]");
}

std::string ListOf(std::vector<std::string> blocks) {
  constexpr size_t kListed = 4;
  const size_t more = std::max(blocks.size(), kListed) - kListed;
  blocks.resize(blocks.size() - more);
  return absl::StrCat(absl::StrJoin(blocks, ", "),
                      more == 0 ? "" : absl::StrCat(" and ", more, " more"));
}

}  // namespace

// Micro-batches and shared layers come back in any order. So a second run is right if it equals any
// of the step's first runs of that tensor.
Audit Auditor::Compare(std::span<const TensorInfo> catalog, std::span<const Observation> first_runs,
                       std::span<const Observation> second_runs) {
  const auto key = [](const Observation& seen) {
    return std::tuple(seen.tensor, seen.summary.count, seen.summary.fingerprint);
  };
  std::set<std::tuple<uint32_t, int64_t, uint32_t>> firsts;
  std::set<uint32_t> tensors;
  for (const Observation& seen : first_runs) {
    firsts.insert(key(seen));
    tensors.insert(seen.tensor);
  }
  Audit audit{.layers = static_cast<uint32_t>(std::ranges::count_if(catalog, IsProduct))};
  std::set<uint32_t> products;
  std::map<std::string_view, bool> differs;  // By block.
  for (const Observation& seen : second_runs) {
    if (!tensors.contains(seen.tensor)) continue;
    const TensorInfo& tensor = catalog[seen.tensor];
    const bool differ = !firsts.contains(key(seen));
    differs[ModuleOf(tensor.name)] |= differ;
    if (IsProduct(tensor)) products.insert(seen.tensor);
    if (differ && audit.differing.empty() &&
        blocks_[std::string(ModuleOf(tensor.name))].trusted()) {
      audit.differing = tensor.name;
    }
  }
  for (const auto& [name, differ] : differs) {
    Block& block = blocks_[std::string(name)];
    if (block.trusted()) continue;
    // A block that differs only now and then must not come to be trusted by luck.
    constexpr int64_t kMostNeeded = int64_t{1} << 40;
    block = differ ? Block{0, std::min(10 * block.needed, kMostNeeded)}
                   : Block{block.repeats + 1, block.needed};
  }
  audit.covered = std::ranges::count_if(products, [&](uint32_t tensor) {
    return blocks_.find(ModuleOf(catalog[tensor].name))->second.trusted();
  });
  std::vector<std::string> left_out;
  for (const auto& [name, block] : blocks_) {
    if (!block.trusted() && block.needed > kAuditsToTrust) left_out.push_back(name);
  }
  audit.left_out = ListOf(std::move(left_out));
  audit.learning = ++audits_ < kAuditsToTrust;
  return audit;
}

}  // namespace gradwatch::shim

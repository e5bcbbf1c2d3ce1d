#include "shim/step/audit.h"

#include "tests/catch.h"

namespace gradwatch::shim {
namespace {

const std::vector<TensorInfo> kLayers = {{"a[up input]", Kind::kAudited},
                                         {"a[up]", Kind::kAudited},
                                         {"b[up]", Kind::kAudited},
                                         {"head[]", Kind::kAudited}};

std::vector<Observation> Runs(std::initializer_list<std::pair<uint32_t, uint32_t>> fingerprints) {
  std::vector<Observation> runs;
  for (const auto& [tensor, fingerprint] : fingerprints) {
    runs.push_back({.tensor = tensor, .summary = {.count = 4, .fingerprint = fingerprint}});
  }
  return runs;
}

// Two micro-batches, which come back in the other order. The head is not run again.
Audit Step(Auditor& auditor, uint32_t second_a = 1, uint32_t second_b = 2) {
  return auditor.Compare(kLayers, Runs({{0, 7}, {1, 1}, {2, 2}, {3, 3}, {1, 4}, {2, 5}, {3, 6}}),
                         Runs({{2, 5}, {1, 4}, {2, second_b}, {0, 7}, {1, second_a}}));
}

TEST_CASE("the audit trusts a block that has repeated, and names it each time that it does not") {
  Auditor auditor;
  for (int i = 1; i < Auditor::kAuditsToTrust; ++i) REQUIRE(Step(auditor).learning);
  const Audit audit = Step(auditor);
  REQUIRE((!audit.learning && audit.covered == 2 && audit.layers == 3 && audit.left_out.empty()));
  REQUIRE(Step(auditor, 9).differing == "a[up]");
  REQUIRE(Step(auditor, 9).differing == "a[up]");
  REQUIRE(Step(auditor).differing.empty());
}

TEST_CASE("the audit leaves out a block that differs now and then from the start") {
  Auditor auditor;
  for (int i = 0; i < 2000; ++i) {
    const Audit audit = Step(auditor, 1, i % 40 == 2 ? 9 : 2);
    REQUIRE(audit.differing.empty());
    if (!audit.learning) REQUIRE((audit.covered == 1 && audit.left_out == "b"));
  }
}

}  // namespace
}  // namespace gradwatch::shim

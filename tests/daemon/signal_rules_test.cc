// The rules that warn before the loss does.
#include "tests/daemon/rule_cases.h"

namespace gradwatch::daemon {
namespace {

Part Reading(int steps, Draft::Sampled tensor, double value) {
  return {steps, [=](Draft& draft) { draft.Add(tensor, value); }};
}

TEST_CASE("the rule for growing outputs") {
  const Part small = Output(5, 0.5);
  Check(ActivationGrowthEntry(),
        {{"large, and far above its start",
          {small, Output(12, 60), Output(2, 1)},
          "5 clear, 9 unknown, 3 warning activation_growth, 2 clear"},
         {"a few large steps", {small, Output(9, 1e4), small}, "5 clear, 9 unknown, 5 clear"},
         {"far above its start, but small", {Output(5, 0.01), Output(20, 25)}, "25 clear"},
         {"large from the start", {Output(5, 300), Output(20, 900)}, "25 clear"},
         {"slowly", {Output(1500, 1), Output(2000, 15), Output(100, 100)}, "3600 clear"},
         {"it settles",
          {small, Output(2010, 60)},
          "5 clear, 9 unknown, 1992 warning activation_growth, 9 clear"},
         {"a bad step", {small, {2, &Draft::Overflow}}, "5 clear, 2 unknown"}});
  Check(ActivationGrowthEntry(), {{"silenced", {small, Output(12, 60)}, "17 unknown"}},
        {.silenced_tensors = {"block"}});
}

TEST_CASE("the rule for attention logits") {
  const auto at = [](int steps, double bound) { return Reading(steps, Draft::kLogits, bound); };
  Check(AttentionLogitsEntry(),
        {{"they grow",
          {at(2, 3), at(3, 2000), {4}, at(1, 10)},
          "2 clear, 1 unknown, 2 warning attention_logits, 4 unknown, 1 clear"},
         {"under the limit", {at(2, 3), at(3, 900)}, "5 clear"},
         {"a pretrained model starts high", {at(2, 2000), at(3, 7000)}, "5 clear"},
         {"and grows from there",
          {at(2, 2000), at(2, 9000)},
          "2 clear, 1 unknown, 1 warning attention_logits"}});
}

TEST_CASE("the rule for the update") {
  const auto at = [](int steps, double update, double surprise, int64_t count = 10'000) {
    return Part{
        steps, [=](Draft& draft) {
          const auto n = static_cast<double>(count);
          draft.updates = {
              {Draft::kUpdate, {count, n * update * update, 1e-6, n * surprise * surprise, n}}};
        }};
  };
  const Part calm = at(5, 0.2, 1);
  Check(UpdateSpikeEntry(),
        {{"a stale second moment",
          {calm, at(1, 0.5, 4), calm},
          "5 clear, 1 warning update_spike, 5 clear"},
         {"momentum alone", {calm, at(1, 0.9, 1)}, "5 clear, 1 warning update_spike"},
         {"one hard batch", {calm, at(1, 0.25, 4)}, "6 clear"},
         {"the first steps", {at(1, 0.2, 1), at(1, 1, 4)}, "2 clear"},
         {"a tiny weight", {at(5, 0.2, 1, 10), at(1, 1, 4, 10)}, "6 unknown"},
         {"not read", {{3}}, "3 unknown"}});
}

TEST_CASE("the router's rule") {
  const auto at = [](int steps, int64_t idle, double spread) {
    return Part{steps, [=](Draft& draft) {
                  Summary& load = draft.Add(Draft::kLoad, 1).summary;
                  load.zeros = idle;
                  load.std = spread;
                  load.max = 8;
                }};
  };
  Check(RouterCollapseEntry(),
        {{"an idle expert",
          {at(2, 0, 0.1), at(102, 1, 0.4), at(1, 0, 0.1)},
          "2 clear, 100 unknown, 2 warning router_collapse, 1 clear"},
         {"a few take most", {at(101, 0, 2)}, "100 unknown, 1 warning router_collapse"},
         {"uneven while young", {at(90, 2, 1), at(20, 0, 0.5)}, "90 unknown, 20 clear"}});
}

TEST_CASE("the rule for uncleared gradients") {
  const Part cleared{2, [](Draft& draft) { draft.Add(Draft::kLeftover, 0).summary.zeros = 8; }};
  Check(UnclearedEntry(), {{"never cleared",
                            {Reading(4, Draft::kLeftover, 1), cleared},
                            "2 unknown, 2 warning uncleared_gradients, 2 clear"},
                           {"not read", {{3}}, "3 unknown"}});
}

TEST_CASE("the rules for weights that do not move") {
  // Only `w` moves, unless `all` are still.
  const auto still = [](int steps, DType dtype, const Obstacles& obstacles, bool all = false) {
    return Part{steps, [=](Draft& draft) {
                  draft.Add(Draft::kOtherWeight, 1).dtype = dtype;
                  draft.obstacles = obstacles;
                  if (all) draft.Of(Draft::kWeight).fingerprint = 0;
                }};
  };
  const std::vector<uint32_t> v = {Draft::kOtherGrad};
  const Part rounds = still(50, DType::kBFloat16, {});
  const Part no_rate =
      still(30, DType::kFloat32, {.zero_rate = {Draft::kGrad, Draft::kOtherGrad}}, true);
  Check(StuckWeightsEntry(),
        {{"in no optimizer",
          {still(30, DType::kFloat32, {.no_optimizer = v})},
          "1 unknown, 24 clear, 5 warning stuck_weights"},
         {"rounded away", {rounds}, "1 unknown, 45 clear, 4 warning stuck_weights"},
         {"a master copy may move",
          {still(50, DType::kBFloat16, {.indirect = v})},
          "1 unknown, 49 clear"},
         {"all of them", {no_rate}, "1 unknown, 24 clear, 5 unknown"}});
  Check(NotLearningEntry(),
        {{"a rate of zero may be planned", {no_rate}, "25 clear, 5 warning not_learning"},
         {"only some", {rounds}, "50 clear"}});
}

}  // namespace
}  // namespace gradwatch::daemon

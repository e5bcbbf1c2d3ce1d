// What each rule answers, step by step.
#include "tests/daemon/rule_cases.h"

namespace gradwatch::daemon {
namespace {

void Skipped(Draft& draft) {
  draft.Overflow();
  draft.guarded = true;
  draft.previous_applied = Applied::kNo;
}

void BadLoss(Draft& draft) {
  draft.vote->bad_loss = 1;
  draft.vote->loss = NAN;
}

void Unmeasured(Draft& draft) {
  draft.vote = {.voters = Story::kRanks, .unmeasured = Story::kRanks};
  draft.previous_applied = Applied::kUnknown;
  draft.observations.clear();
}

TEST_CASE("the overflow rule") {
  Check(
      OverflowEntry(),
      {{"with no guard",
        {{5}, {2, &Draft::Overflow}, {3}},
        "5 clear, 2 critical overflow, 3 clear"},
       {"skipped, but 20 times in a row", {{25, Skipped}}, "19 info overflow, 6 critical overflow"},
       {"the loss alone", {{4, BadLoss}}, "2 warning overflow, 2 critical overflow"},
       {"nothing measured", {{2}, {3, Unmeasured}}, "2 clear, 3 unknown"}});
}

TEST_CASE("the loss scale's rule") {
  const auto at = [](int steps, double scale) {
    return Part{steps, [=](Draft& draft) { draft.loss_scale = scale; }};
  };
  // From 65536, at step `from`.
  const auto halving = [](int steps, int from) {
    return Part{steps, [=](Draft& draft) {
                  Skipped(draft);
                  draft.loss_scale = std::ldexp(65536.0, from - static_cast<int>(draft.step));
                }};
  };
  Check(LossScaleEntry(),
        {{"no scaler", {{5}}, "5 unknown"},
         {"finding its level at the start", {halving(14, 0), at(5, 4)}, "14 unknown, 5 clear"},
         {"falling by over 1024 once settled",
          {at(20, 65536), halving(13, 20)},
          "20 clear, 11 unknown, 2 critical loss_scale_collapse"},
         {"three overflows at 1 or less",
          {halving(20, 0)},
          "18 unknown, 2 critical loss_scale_collapse"}});
}

TEST_CASE("the gradient's rule") {
  const Part usual{60};
  const Part one_layer{1, [](Draft& draft) { draft.Fill(Draft::kOtherGrad, 0.5); }};
  const Part short_batch{1, [](Draft& draft) {
                           draft.Of(Draft::kActivation).count = 1;
                           draft.vote->grad_norm = 2.4;
                         }};
  Check(GradientEntry(),
        {{"under 6 times", {usual, Norm(1, 1.4), {5}}, "66 clear"},
         {"a summed loss, whose norm is always large", {Norm(60, 5e4)}, "60 clear"},
         {"a batch of one", {usual, short_batch, {5}}, "66 clear"},
         {"one huge step", {usual, Norm(1, 1e20), {5}}, "60 clear, 1 warning grad_spike, 5 clear"},
         {"one bump in the warm-up", {{30}, Norm(1, 2), {5}}, "36 clear"},
         {"two", {{30}, Norm(2, 2)}, "31 clear, 1 warning grad_spike"},
         {"a large one", {{30}, Norm(1, 4)}, "30 clear, 1 warning grad_spike"},
         {"one layer", {usual, one_layer, {5}}, "60 clear, 1 warning grad_spike, 5 clear"},
         {"a young layer that comes alive",
          {usual,
           {1,
            [](Draft& draft) {
              draft.Fill(Draft::kOtherGrad, 0.5);
              draft.vote->grad_norm = 0.2;
            }}},
          "61 clear"},
         {"three steps over the limit",
          {usual, Norm(5, 5e4)},
          "60 clear, 2 warning grad_spike, 3 critical grad_explosion"},
         {"a climb by 1000 times",
          {usual, Norm(1, 0.95), Norm(1, 2.4), Norm(1, 16), Norm(1, 145), Norm(1, 960)},
          "61 clear, 3 warning grad_spike, 1 critical grad_explosion"},
         {"no finite norm", {{2}, {2, &Draft::Overflow}, {2, Unmeasured}}, "2 clear, 4 unknown"}});
  Check(GradientEntry(), {{"a raised limit", {Norm(20, 5e4)}, "20 clear"}},
        {.numbers = {{"grad_norm_limit", 1e5}}});
}

TEST_CASE("the loss's rule") {
  const Part usual{200};
  // The median of 25 moves at the 13th step, which is the first of the 30.
  Check(LossEntry(),
        {{"one high step", {usual, Loss(1, 7), {5}}, "200 clear, 1 warning loss_spike, 5 clear"},
         {"a jump that stays",
          {usual, Loss(50, 7)},
          "200 clear, 41 warning loss_spike, 9 critical divergence"},
         {"a fall", {usual, Loss(50, 1)}, "250 clear"},
         {"no finite loss", {{2}, {2, BadLoss}, {2, Unmeasured}}, "2 clear, 4 unknown"}});
}

TEST_CASE("the rule for a job that does not learn") {
  const Part dropped{27, [](Draft& draft) { draft.previous_applied = Applied::kNo; }};
  const Part backing_off{27, [](Draft& draft) {
                           Skipped(draft);
                           draft.loss_scale = std::ldexp(1.0, 40 - static_cast<int>(draft.step));
                         }};
  Check(NotLearningEntry(),
        {{"zero gradients", {Norm(26, 0), {1}}, "24 clear, 2 critical not_learning, 1 clear"},
         {"no update", {dropped}, "24 clear, 3 critical not_learning"},
         {"a scaler at work", {backing_off}, "27 clear"},
         {"nothing measured", {{2}, {2, Unmeasured}}, "2 clear, 2 unknown"}});
}

TEST_CASE("the dead gradient's rule") {
  const Part zero{31, [](Draft& draft) { draft.Fill(Draft::kOtherGrad, 0); }};
  const Part absent{31, [](Draft& draft) {
                      draft.observations.erase(draft.observations.begin() + Draft::kOtherGrad);
                      draft.absent = {Draft::kOtherGrad};
                    }};
  Check(DeadGradientEntry(),
        {{"zero", {zero, {1}}, "29 clear, 2 warning dead_gradient, 1 clear"},
         {"absent from now on", {{1}, absent}, "30 clear, 2 warning dead_gradient"},
         {"beside the modules, and never used", {absent}, "31 clear"},
         {"no gradient at all", {{2}, Norm(40, 0)}, "2 clear, 40 unknown"}});
  Check(DeadGradientEntry(), {{"silenced", {zero}, "31 clear"}}, {.silenced_tensors = {"v"}});
}

TEST_CASE("the headroom rule") {
  const auto in_fp16 = [](int steps, double value, int64_t underflow = 0) {
    return Part{steps, [=](Draft& draft) {
                  draft.observations[Draft::kActivation].dtype = DType::kFloat16;
                  draft.Fill(Draft::kActivation, value);
                  for (const auto grad : {Draft::kGrad, Draft::kOtherGrad}) {
                    draft.Of(grad).underflow = underflow;
                  }
                }};
  };
  Check(HeadroomEntry(),
        {{"past half", {in_fp16(2, 32000), in_fp16(2, 33000)}, "2 clear, 2 warning headroom"},
         {"a mask at the very top", {in_fp16(2, 65504)}, "2 clear"},
         {"underflow", {in_fp16(21, 1, 90)}, "19 clear, 2 warning headroom"},
         {"no tensors", {{2, Unmeasured}, {2, &Draft::Overflow}}, "4 unknown"}});
}

TEST_CASE("the rule for an odd rank") {
  const auto odd = [](uint32_t rank) {
    return Part{1,
                [=](Draft& draft) { draft.Fill(Draft::kOwnGrad, draft.rank == rank ? 1 : 0.01); }};
  };
  Check(RankOutlierEntry(),
        {{"the same rank three times",
          {odd(2), {3}, odd(2), {3}, odd(2)},
          "1 unknown, 3 clear, 1 unknown, 3 clear, 1 warning rank_outlier"},
         {"a hard batch that moves", {odd(0), odd(1), odd(2), odd(0), odd(1), odd(0)}, "6 unknown"},
         {"an overflow", {{1}, {2, &Draft::Overflow}}, "1 clear, 2 unknown"}});
}

TEST_CASE("the replicas' rule") {
  const Part differ{2, [](Draft& draft) { draft.vote->data_parallel_mismatch = true; }};
  const Part tie_differs{2, [](Draft& draft) { draft.vote->other_copies_mismatch = true; }};
  const Part weights_unread{2, [](Draft& draft) { draft.observations.pop_back(); }};
  const Part unchecked{2, [](Draft& draft) { draft.vote->unchecked = 1; }};
  Check(ReplicaEntry(), {{"data-parallel copies",
                          {{1}, differ, {1}},
                          "1 clear, 2 critical replica_mismatch, 1 clear"},
                         {"other copies", {tie_differs}, "2 warning replica_mismatch"},
                         {"weights differ until they are read again",
                          {differ, weights_unread, {1}},
                          "4 critical replica_mismatch, 1 clear"},
                         {"a rank gives no fingerprints",
                          {differ, unchecked, {2, Unmeasured}},
                          "2 critical replica_mismatch, 4 unknown"}});
}

}  // namespace
}  // namespace gradwatch::daemon

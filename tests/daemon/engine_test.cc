// Stories in which several rules speak: their incidents, the safe step and the verdict.
#include <random>

#include "daemon/incidents/verdict.h"
#include "daemon/incidents/wording.h"
#include "daemon/rules/rules.h"
#include "daemon/store/incident_codec.h"
#include "tests/catch.h"
#include "tests/daemon/story.h"

namespace gradwatch::daemon {
namespace {

struct Told {
  std::vector<Incident> incidents;
  Verdict verdict;
  std::string name;
  Point first;

  // "critical overflow 60 open safe 59; ...".
  std::string Text() const {
    std::string text;
    for (const Incident& each : incidents) {
      text += (text.empty() ? "" : "; ") + std::string(NameOf(each.severity)) + " " +
              std::string(NameOf(each.kind)) + " " + std::to_string(each.first.step) +
              (each.healed ? " healed" : " stands") + " safe " +
              (each.safe.step ? std::to_string(*each.safe.step) : "none");
    }
    return text;
  }
};

Told Tell(const std::vector<Part>& parts, int64_t first_step = 0, const Past& past = {}) {
  const Settings settings;
  const Story story(parts, first_step);
  Engine engine = MakeEngine(
      {"job", "at" + std::to_string(first_step), "node", [&] { return past; }}, settings);
  engine.Inherit();
  for (const ClosedStep& step : story.steps()) engine.OnStep(step);
  engine.OnEnd(Applied::kUnknown);
  engine.CloseAll();
  engine.Settle();
  return {{engine.incidents().begin(), engine.incidents().end()},
          VerdictOf(engine.incidents(), story.steps().size(), End::kClean),
          "at" + std::to_string(first_step),
          {0, first_step}};
}

void SkippedByGuard(Draft& draft) {
  draft.Overflow();
  draft.guarded = true;
  draft.previous_applied = Applied::kNo;
}

const Part kAfterSkip{1, [](Draft& draft) { draft.previous_applied = Applied::kNo; }};
const Part kNan{1, &Draft::Overflow};
const Part kPoisoned{30, &Draft::Poison};

TEST_CASE("pairs of rules tell one story") {
  const Part both{1, [](Draft& draft) { draft.vote = {.voters = 3, .grad_norm = 9, .loss = 7}; }};
  const Part differ{5, [](Draft& draft) { draft.vote->data_parallel_mismatch = true; }};
  const Part unchecked{30, [](Draft& draft) { draft.vote->unchecked = 1; }};
  const struct {
    const char* name;
    std::vector<Part> story;
    std::string told;
    Verdict verdict;
  } cases[] = {
      {"a healthy run", {{300}}, "", Verdict::kFinished},
      {"one huge step",
       {{60}, Norm(1, 1e20), {20}},
       "warning grad_spike 60 healed safe 59",
       Verdict::kFinished},
      {"a spike of both the gradient and the loss is one incident",
       {{60}, both, {20}},
       "warning grad_spike 60 healed safe 58",
       Verdict::kFinished},
      {"such a spike has not healed while the loss is still up",
       {{300}, both, Loss(35, 7)},
       "warning grad_spike 300 stands safe 298",
       Verdict::kUnsure},
      {"one calm step before the end does not heal an explosion",
       {{60}, Norm(5, 5e4), {1}},
       "critical grad_explosion 60 stands safe 59",
       Verdict::kDiverged},
      {"an explosion that heals, and a NaN much later",
       {{60}, Norm(5, 5e4), {100}, kNan, kPoisoned},
       "critical grad_explosion 60 healed safe 59; critical overflow 165 stands safe 164",
       Verdict::kDiverged},
      {"an explosion that goes on to infinity has not healed",
       {{60}, Norm(5, 5e4), kNan, kPoisoned},
       "critical grad_explosion 60 stands safe 59; critical overflow 65 stands safe 59",
       Verdict::kDiverged},
      {"a jump of the loss that is NaN before it can be called a divergence",
       {{300}, Loss(20, 7), kNan, kPoisoned},
       "warning loss_spike 300 stands safe 298; critical overflow 320 stands safe 298",
       Verdict::kDiverged},
      {"a skipped step does no harm",
       {{60}, {1, SkippedByGuard}, kAfterSkip, {20}, kNan, kPoisoned},
       "info overflow 60 healed safe 59; critical overflow 82 stands safe 81",
       Verdict::kDiverged},
      {"hopeless skips do not hide the applied NaN that follows",
       {{22, SkippedByGuard}, kAfterSkip, kNan, kPoisoned},
       "critical overflow 0 healed safe none; critical overflow 23 stands safe 22",
       Verdict::kDiverged},
      {"copies that can no longer be compared have not become equal",
       {{10}, differ, unchecked},
       "critical replica_mismatch 10 stands safe 8",
       Verdict::kDiverged},
      {"copies that are seen equal again have",
       {{10}, differ, {30}},
       "critical replica_mismatch 10 healed safe 8",
       Verdict::kRecovered},
  };
  for (const auto& each : cases) {
    INFO(each.name);
    const Told told = Tell(each.story);
    CHECK(told.Text() == each.told);
    CHECK(NameOf(told.verdict) == NameOf(each.verdict));
  }
}

TEST_CASE("a divergence that later goes NaN keeps the safe step before it") {
  const Told told = Tell({{300}, Loss(180, 7), kNan, kPoisoned});
  REQUIRE(told.incidents.size() == 2);
  const Incident& divergence = told.incidents[0];
  REQUIRE(divergence.kind == IncidentKind::kDivergence);
  const int64_t safe = divergence.safe.step.value();
  REQUIRE((270 < safe && safe < 300));
  REQUIRE(Next(told.incidents[1]) == "restart from step " + std::to_string(safe) + " or earlier");
  REQUIRE(Headline(divergence) ==
          "divergence in job from step 300 (raised at step 341, 01:05:41 UTC)");
}

TEST_CASE("a harmless incident after a harmful one does not say that all is well") {
  const Told told = Tell({{300}, Loss(100, 7), {3, SkippedByGuard}});
  REQUIRE(told.incidents.at(1).severity == Severity::kInfo);
  REQUIRE(Next(told.incidents[1]).starts_with("restart from step 2"));
}

TEST_CASE("spikes that keep coming are one incident, which says so") {
  const Part spike = Norm(1, 9);
  const Told told = Tell({{200}, spike, {150}, spike, {150}, spike, {300}, spike, {20}});
  REQUIRE(told.Text() ==
          "warning grad_spike 200 healed safe 501; warning grad_spike 803 healed safe 802");
  REQUIRE(Evidence(told.incidents[0]).starts_with("spikes keep coming: 3 spikes since step 200"));
  REQUIRE(Next(told.incidents[0]).starts_with("lower the learning rate"));
  REQUIRE(Next(told.incidents[1]).starts_with("nothing"));
}

TEST_CASE("a critical incident tells what led up to it, and its safe step lies before that") {
  const auto last = [](const std::vector<Part>& story) { return Tell(story).incidents.back(); };
  const auto odd = [](uint32_t rank) {
    return Part{21,
                [=](Draft& draft) { draft.Fill(Draft::kOwnGrad, draft.rank == rank ? 1 : 0.01); }};
  };
  const Part bad_data{1, [](Draft& draft) {
                        draft.Overflow();
                        if (draft.origin)
                          draft.origin = {Basis::kReceived, Phase::kForward, "input"};
                      }};
  const Part spike = Norm(1, 9);
  const Part grown = Output(100, 60);

  const Incident after_growth = last({{50}, grown, kNan, kPoisoned});
  CHECK(after_growth.safe.step == 48);
  CHECK(Evidence(after_growth)
            .ends_with("before it came activation_growth in \"block\" from step 49"));
  CHECK(last({{50}, grown, {300}, kNan, kPoisoned}).safe.step == 449);
  CHECK(last({{50}, grown, bad_data, kPoisoned}).safe.step == 149);
  CHECK(!SafePointOf(Tell({{50}, grown}).incidents, Doubts::kCount));

  // The output had grown as healthy ones do, and passed its limit only once the loss had risen.
  const Part both{100, [](Draft& draft) {
                    draft.vote->loss = 7;
                    draft.Fill(Draft::kActivation, 60);
                  }};
  const Part risen{5, [](Draft& draft) {
                     draft.vote->loss = 7;
                     draft.Fill(Draft::kActivation, 10);
                   }};
  const Told late = Tell({{100}, Output(400, 10), risen, both});
  REQUIRE(late.incidents.at(1).first.step == 99);
  CHECK(late.incidents[0].precursors.empty());
  CHECK(late.incidents[0].safe.step > 480);

  const Incident after_outlier = last({{50}, odd(1), {30}, kNan, kPoisoned});
  CHECK(after_outlier.safe.step == 49);
  CHECK(Evidence(after_outlier).ends_with("rank_outlier on rank 1 from step 50"));
  CHECK(last({{50}, odd(2), {30}, kNan, kPoisoned}).safe.step == 100);

  CHECK(Evidence(last({{200}, spike, {150}, spike, {150}, spike, {50}, kNan, kPoisoned}))
            .ends_with("before it came 3 spikes from step 200"));
}

Past After(const Told& attempt, int64_t step, const Past& earlier = {}) {
  const Point first = attempt.first;
  return earlier.Extend(attempt.name, attempt.incidents, {step - first.step, step});
}

std::string SafeOf(const Incident& incident) {
  return incident.safe.step ? std::to_string(*incident.safe.step) + " " + incident.safe.attempt
                            : "none";
}

TEST_CASE("weights that came in bad take the earlier attempt's safe step") {
  const Told poisoned = Tell({{42}, kNan, kPoisoned});
  const auto safe = [&](const std::vector<Part>& story, int64_t resumed, int64_t first_step) {
    return SafeOf(Tell(story, first_step, After(poisoned, resumed)).incidents.at(0));
  };
  CHECK(safe({kPoisoned}, 50, 51) == "41 at0");
  CHECK(safe({kPoisoned}, 50, 0) == "41 at0");  // The loop counts from 0 again.
  CHECK(safe({kNan}, 50, 51) == "41 at0");
  CHECK(safe({kNan}, 40, 41) == "40 at0");     // Its own NaN, from a sound checkpoint.
  CHECK(safe({kPoisoned}, 30, 31) == "none");  // So step 30 was not safe after all.
  CHECK(safe({{5}, kNan}, 40, 41) == "45 ");
  CHECK(SafeOf(Tell({kPoisoned}, 51).incidents.at(0)) == "none");
  CHECK(Next(Tell({kPoisoned}, 51, After(poisoned, 50)).incidents.at(0)) ==
        "restart from step 41 of attempt at0 or earlier");
}

TEST_CASE("a resume from weights that had diverged is critical at its first step") {
  const Told diverged = Tell({{300}, Loss(100, 7)});
  const std::string earlier = std::to_string(diverged.incidents.at(0).safe.step.value()) + " at0";
  const Past past = After(diverged, 349);

  const Told late = Tell({Loss(60, 7), kNan, kPoisoned}, 350, past);
  REQUIRE(late.incidents.size() == 2);
  CHECK(Headline(late.incidents[0]) == "divergence in job at step 350");
  CHECK(late.incidents[0].severity == Severity::kCritical);
  for (const Incident& incident : late.incidents) CHECK(SafeOf(incident) == earlier);
  const Told short_one = Tell({Loss(3, 7)}, 350, past);
  CHECK(SafeOf(Tell({Loss(1, 7)}, 353, After(short_one, 352, past)).incidents.at(0)) == earlier);

  CHECK(Tell({{100}}, 251, After(diverged, 250)).Text().empty());
  // Between the safe step and the onset, it is in doubt until it has got past the old trouble.
  CHECK(
      Tell({{30}}, 296, After(diverged, 295)).Text().starts_with("warning divergence 296 stands"));
  CHECK(
      Tell({{99}}, 296, After(diverged, 295)).Text().starts_with("warning divergence 296 healed"));
}

TEST_CASE("a warning counts across a resume as it would in one attempt") {
  const Told warned = Tell({{50}, Output(100, 60), {70}});
  CHECK(SafeOf(Tell({{20}, kNan}, 220, After(warned, 219)).incidents.at(0)) == "48 at0");
  CHECK(SafeOf(Tell({{200}, kNan}, 220, After(warned, 219)).incidents.at(0)) == "419 ");
}

TEST_CASE("no finding reaches back before the horizon of any earlier step") {
  std::mt19937 random(GENERATE(range(0, 40)));
  std::vector<Part> parts = {{60}};
  for (int i = 0; i < 6; ++i) {
    const int length = 1 + static_cast<int>(random() % 150);
    const auto slope = std::make_shared<double>(0);
    const Part rise{length, [slope](Draft& draft) { draft.vote->loss = 2 + (*slope += 0.001); }};
    const Part choices[] = {{length},   {length}, Loss(length, 7),   Output(length, 60),
                            Norm(1, 9), rise,     Norm(length, 5e4), Output(length, 10)};
    parts.push_back(choices[random() % std::size(choices)]);
  }
  parts.insert(parts.end(), {kNan, kPoisoned});
  const Settings settings;
  const Story story(parts);
  Engine engine = MakeEngine({"job", "first", "node"}, settings);
  int64_t horizon = -2;
  for (const ClosedStep& step : story.steps()) {
    engine.OnStep(step);
    const std::optional<Point> safe = SafePointOf(engine.incidents(), Doubts::kCount);
    REQUIRE((!safe || safe->sequence >= horizon));
    horizon = std::max(horizon, engine.Horizon());
  }
  CHECK(horizon > 10);
}

TEST_CASE("a run that has recovered is not told to go back") {
  const Told told = Tell({{60}, Norm(5, 5e4), {100}});
  REQUIRE(told.verdict == Verdict::kRecovered);
  CHECK(Next(told.incidents.at(0)).find("restart") == std::string::npos);
  CHECK(!told.incidents[0].may_need_checkpoint());
}

TEST_CASE("a rise is dated at its foot") {
  const int length = GENERATE(40, 400);
  std::mt19937 random(length);
  std::normal_distribution<double> noise(0, 0.03);
  const Part curve{2200, [&](Draft& draft) {
                     const auto step = static_cast<double>(draft.step);
                     draft.vote->loss = 2.2 + 8.8 * std::exp(-step / 120) + noise(random) +
                                        1.8 * std::clamp((step - 1500) / length, 0.0, 1.0);
                   }};
  const Incident divergence = Tell({curve}).incidents.back();
  REQUIRE(divergence.kind == IncidentKind::kDivergence);
  CHECK(std::abs(divergence.first.step - 1500) <= 10);
  CHECK((1450 < divergence.safe.step && divergence.safe.step <= 1500));
}

TEST_CASE("a spike that has not ended names a step to go back to, and one that has does not") {
  REQUIRE(Next(Tell({{60}, Norm(1, 9)}).incidents.at(0)).ends_with("from step 59 or earlier"));
  REQUIRE(Next(Tell({{60}, Norm(1, 9), {20}}).incidents.at(0)).ends_with("their batches"));
}

TEST_CASE("in random stories, no incident calls a step safe after a NaN that was never undone") {
  std::mt19937 random(GENERATE(range(0, 60)));
  std::vector<Part> story = {{30}};
  int steps = 30;
  for (int i = 0; i < 6; ++i) {
    const int length = 1 + static_cast<int>(random() % 40);
    const Part choices[] = {
        {length}, Loss(length, 7), Norm(length, 5e4), Norm(length, 0), {length, SkippedByGuard}};
    story.insert(story.end(), {choices[random() % std::size(choices)], kAfterSkip});
    steps += length + 1;
  }
  story.insert(story.end(), {kNan, kPoisoned});
  const Told told = Tell(story);
  REQUIRE(told.verdict == Verdict::kDiverged);
  const int64_t attempts = SafePointOf(told.incidents, Doubts::kCount).value().step;
  REQUIRE(attempts < steps);
  for (const Incident& incident : told.incidents) REQUIRE(incident.safe.step.value() <= attempts);
}

TEST_CASE("incidents that release 0.1 stored get the right safe step") {
  const AttemptRow row{.next_sequence = 510, .end = End::kClean};
  const auto stored = [&](const std::string& kind, int first, int last, const std::string& next) {
    const auto point = [](int step) {
      return R"({"sequence":)" + std::to_string(step) + R"(,"step":)" + std::to_string(step) + "}";
    };
    return DecodeIncident(R"({"kind":")" + kind + R"(","severity":"critical","open":false,)" +
                              R"("origin":{"evidence":2},"first":)" + point(first) + R"(,"last":)" +
                              point(last) + R"(,"last_clean_step":)" + std::to_string(first - 1) +
                              R"(,"next":")" + next + R"("})",
                          row)
        .value();
  };
  std::vector<Incident> incidents = {
      stored("replica_mismatch", 50, 60,
             "see that ranks agree; then restart from step 49 or earlier"),
      stored("divergence", 290, 479,
             "restart from step 289 or earlier, with a lower learning rate"),
      stored("overflow", 480, 509, "restart from step 479 or earlier"),
      stored("rank_lost", 510, 510, "resume from the latest checkpoint")};
  MarkSafeSteps(incidents, nullptr);
  REQUIRE(Next(incidents[0]).starts_with("nothing"));
  REQUIRE(incidents[0].advice == "but first see that ranks agree");
  REQUIRE(Next(incidents[1]) == "restart from step 289 or earlier, with a lower learning rate");
  REQUIRE(Next(incidents[2]) == "restart from step 289 or earlier");
  REQUIRE(Next(incidents[3]) == "restart from step 289 or earlier");
  REQUIRE(incidents[2].origin.basis == Basis::kMade);
  REQUIRE(VerdictOf(incidents, row.next_sequence, row.end) == Verdict::kDiverged);

  std::vector<Incident> again;
  again.reserve(incidents.size());
  for (const Incident& each : incidents)
    again.push_back(DecodeIncident(EncodeIncident(each), {}).value());
  MarkSafeSteps(again, nullptr);
  REQUIRE(again == incidents);
}

}  // namespace
}  // namespace gradwatch::daemon

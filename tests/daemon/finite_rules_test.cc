// The rules on the job's scalars, on a flat loss, and the origins of spikes.
#include <random>

#include "daemon/incidents/spikes.h"
#include "daemon/rules/config.h"
#include "daemon/store/incident_codec.h"
#include "tests/daemon/rule_cases.h"

namespace gradwatch::daemon {
namespace {

Part Given(int steps, const std::function<double(double)>& value, uint64_t every = 1) {
  return {steps, [=](Draft& draft) {
            if (draft.sequence % every != 0 || draft.rank != 1) return;
            draft.scalars = {{"entropy", value(static_cast<double>(draft.sequence))}};
          }};
}

Part Level(int steps, double value) {
  return Given(steps, [=](double) { return value; });
}

std::vector<Incident> IncidentsOf(const std::string& config, const std::vector<Part>& parts) {
  const Settings settings = Config::Parse(config, "config").value().For("job");
  Engine engine = MakeEngine({"job", "attempt"}, settings);
  const Story story(parts);
  for (const ClosedStep& step : story.steps()) engine.OnStep(step);
  engine.Settle();
  return {engine.incidents().begin(), engine.incidents().end()};
}

TEST_CASE("a scalar's rule is broken by a limit or by a jump") {
  const RuleEntry entry{[](const Settings& all) { return MakeScalarRule(all.scalars.front()); }};
  Check(entry,
        {{"above", {Level(3, 1), Level(2, 9), Level(2, 1)}, "3 clear, 2 warning scalar, 2 clear"},
         {"below", {Level(2, -1)}, "2 warning scalar"},
         {"not finite, or not given", {Level(2, NAN), {2}}, "4 unknown"}},
        {.scalars = {{"ent*", 8, 0}}});
  Check(entry,
        {{"up, for good", {Level(5, 1), Level(200, 3.1)}, "5 clear, 200 warning scalar"},
         {"down", {Level(5, -1), Level(2, -0.3)}, "5 clear, 2 warning scalar"},
         {"too early to tell", {Level(4, 1), Level(2, 9)}, "6 clear"},
         {"from zero", {Level(20, 0), Level(2, 9)}, "22 clear"},
         {"slowly", {Given(500, [](double step) { return 10 + step / 4; })}, "500 clear"}},
        {.scalars = {{.name = "entropy", .jump = 3}}});
}

TEST_CASE("a critical scalar's safe step lies shortly before it began to move") {
  std::mt19937 random(0);
  for (int trial = 0; trial < 40; ++trial) {
    const double onset = 100 + random() % 100;
    const double length = 1 + random() % 30;
    const uint64_t every = trial % 2 == 0 ? 1 : 5;
    const auto entropy = [&](double step) {
      const double noise = std::normal_distribution(0.0, 0.01)(random);
      return (3 - step / 2000 + noise) * std::clamp(1 - (step - onset) / length, 0.01, 1.0);
    };
    const auto incidents = IncidentsOf("scalars: [{name: entropy, below: 0.2, severity: critical}]",
                                       {Given(240, entropy, every)});
    CAPTURE(onset, length, every);
    REQUIRE(incidents.size() == 1);
    REQUIRE(incidents[0].stands());
    REQUIRE(*incidents[0].safe.step <= onset);
    REQUIRE(*incidents[0].safe.step >= onset - 10 - 2 * static_cast<double>(every));
  }
}

TEST_CASE("a slow drift is dated to its start, and the rule has said that it reaches so far") {
  const std::function<double(double)> drifts[] = {[](double t) { return 2 - t / 50; },
                                                  [](double t) { return 2 - t / 200; },
                                                  [](double t) { return 2 * std::pow(0.98, t); },
                                                  [](double t) { return 2 * std::pow(1.02, t); }};
  std::mt19937 random(0);
  for (size_t trial = 0; trial < 4 * std::size(drifts); ++trial) {
    const uint64_t every = trial % 2 == 0 ? 1 : 10;
    const auto value = [&](double step) {
      return drifts[trial / 4](std::max(step - 300, 0.0)) *
             std::normal_distribution(1.0, 0.02)(random);
    };
    const ScalarLimit limit{"entropy", 200, 0.02, {}, Severity::kCritical};
    const std::unique_ptr<Rule> rule = MakeScalarRule(limit);
    const Story story({Given(720, value, every)});
    int64_t reach = 0;
    Answer answer;
    for (auto step = story.steps().begin(); !std::holds_alternative<Finding>(answer); ++step) {
      REQUIRE(step != story.steps().end());
      answer = rule->Check(*step);
      reach = std::max(reach, rule->reach());
    }
    const int64_t safe = std::get<Finding>(answer).before->sequence;
    CAPTURE(trial, reach, safe);
    REQUIRE((200 <= reach && reach <= safe && safe <= 300));
  }
}

TEST_CASE("a bad rule on a scalar is refused by its line") {
  const std::pair<const char*, const char*> cases[] = {
      {"{name: a}", "needs a name, and one of"},
      {"{above: 1}", "needs a name"},
      {"{name: a, abov: 1}", "near names: above"},
      {"{name: a, above: high}", "must be a number, not 'high'"},
      {"{name: a, above: nan}", "must be a number"},
      {"{name: a, jump: 0.5}", "above 1"},
      {"{name: a, above: 1, below: 2}", "every value"},
      {"{name: a, above: 1, severity: fatal}", "severity"},
      {"entropy", "key: value"}};
  for (const auto& [rule, cause] : cases) {
    const std::string error(
        Config::Parse(std::string("scalars:\n- ") + rule, "rules.yml").status().message());
    CAPTURE(rule, error);
    REQUIRE((error.starts_with("rules.yml, line 2") && error.find(cause) != std::string::npos));
  }
}

TEST_CASE("a loss that is flat is stuck only if it has not fallen, and is not falling") {
  const auto falling = [](Draft& draft) { draft.vote->loss = 2 - 1e-6 * double(draft.sequence); };
  const auto moving = [](const Part& part) {
    return Part{part.steps, [=](Draft& draft) {
                  part.change(draft);
                  draft.Add(Draft::kChange, 0.01);
                }};
  };
  Check(FlatLossEntry(),
        {{"from the start", {moving(Loss(102, 0.6931))}, "99 unknown, 3 warning not_learning"},
         {"converged", {moving(Loss(5, 2)), moving(Loss(110, 0.5))}, "99 unknown, 16 clear"},
         {"zero by construction", {moving(Loss(110, 1e-8))}, "99 unknown, 11 clear"},
         {"one batch, at a low rate", {moving({110, falling})}, "99 unknown, 11 clear"},
         {"the weights are not seen to move", {Loss(110, 2)}, "110 unknown"}});
}

Spike OnRank(uint32_t rank, Outlier outlier) {
  return {.step = 7, .rank = rank, .host = "host", .outlier = std::move(outlier), .voters = 3};
}

TEST_CASE("a spike names a rank only against the others, in whichever order they are heard") {
  const Outlier calm{.level = 1};
  const Outlier grown{.level = 1, .jump = 100, .tensor = "blocks.2"};
  const Outlier odd_row{.level = 2, .row = 9, .batch = {0, 1, 5}, .in_batch = true};
  const Outlier large{.level = 30};
  const std::pair<std::array<Outlier, 3>, std::vector<uint32_t>> cases[] = {
      {{calm, grown, calm}, {1}}, {{grown, grown, calm}, {}},  {{grown, calm, odd_row}, {2}},
      {{large, calm, calm}, {0}}, {{large, large, large}, {}}, {{calm, calm, calm}, {}}};
  for (const auto& [outliers, named] : cases) {
    std::array<uint32_t, 3> order = {0, 1, 2};
    do {
      Incident incident{{.first = {7, 7}}};
      for (const uint32_t rank : order) AddSpike(incident, OnRank(rank, outliers[rank]));
      REQUIRE(incident.origin.ranks == named);
      REQUIRE(DecodeIncident(EncodeIncident(incident), {})->origins == incident.origins);
    } while (std::ranges::next_permutation(order).found);
  }
  REQUIRE(OnRank(1, grown).Named().ranks.empty());  // It is the only one that has been heard.
}

}  // namespace
}  // namespace gradwatch::daemon

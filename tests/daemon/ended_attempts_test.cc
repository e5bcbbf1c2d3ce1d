// What becomes of an attempt once its ranks have gone.
#include "absl/strings/str_cat.h"
#include "daemon/store/schema.h"
#include "tests/daemon/fake_rank.h"
#include "tests/daemon/live_daemon.h"

namespace gradwatch::testing {
namespace {

using daemon::IncidentKind;
using daemon::Node;

Hello Named(const std::string& attempt, const std::string& job = "job") {
  Hello hello = HelloOf(0, 2, 1);
  hello.job = job;
  hello.attempt = attempt;
  return hello;
}

void RunWhole(Node& node, const Hello& hello, const StepRecord& step, Seconds now) {
  FakeRank rank(node, hello, step.observations.size(), now);
  REQUIRE_OK(rank.Try({.steps = {EncodeStep(step)}, .goodbye = Goodbye{}}, now));
}

size_t TensorsInMemory(const Node& node) {
  size_t tensors = 0;
  node.Inspect([&](const Node::View& view) {
    for (const auto& [name, job] : view.jobs) {
      for (const auto& attempt : job.attempts()) {
        tensors += attempt->roster().tensors().size();
        for (const auto& [number, rank] : attempt->roster().ranks()) {
          tensors += rank.catalog.capacity();
        }
      }
    }
  });
  return tensors;
}

void SetClockBack(const std::string& folder) {
  const auto database =
      daemon::Database::Open(folder + "/" + daemon::kStoreFile, daemon::Database::Access::kWrite)
          .value();
  database->Run("UPDATE attempts SET started = started + 3600, updated = updated + 3600");
  REQUIRE_OK(database->TakeStatus());
}

TEST_CASE("ended attempts keep their verdicts and no catalog, and the latest their layers") {
  const TemporaryFolder folder;
  const auto node = OpenNode(folder.path());
  RunWhole(*node, Named("first", "bad"), BadStep(0, true), Now());
  for (size_t i = 0; i <= Node::kMaxDetailed; ++i) {
    RunWhole(*node, Named("first", absl::StrCat(i)), CleanStep(0, 1, 3), Now());
  }
  REQUIRE(TensorsInMemory(*node) > 0);
  node->Tick(Now());
  REQUIRE(TensorsInMemory(*node) == 0);
  REQUIRE(Shows(*node, R"(verdict{training_job="0",verdict="finished"} 1)"));
  REQUIRE(Shows(*node, R"(verdict{training_job="bad",verdict="diverged"} 1)"));
  REQUIRE(
      Shows(*node, R"(incident_active{training_job="bad",kind="overflow",severity="critical"} 1)"));
  REQUIRE(Shows(*node, R"(layer_grad_norm_squared{training_job="1",layer="blocks.2"} 1)"));
  REQUIRE_FALSE(Shows(*node, R"(layer_grad_norm_squared{training_job="0",layer="blocks.2"} 1)"));
}

TEST_CASE("a command that fails after its ranks have ended is a crash at the right step") {
  const TemporaryFolder folder;
  const auto node = OpenNode(folder.path());
  StepRecord step = CleanStep(0, 1, 3);
  step.step = 70;
  RunWhole(*node, Named("first"), step, Now());
  node->Tick(Now());
  node->NoteLaunch({.failure = "exited with status 1"}, Now());
  const daemon::Incident crash = Stored(folder.path()).incidents.at(0);
  REQUIRE(crash.kind == IncidentKind::kCrash);
  REQUIRE(crash.safe.step == 70);
}

TEST_CASE("a lost rank that comes back finds its baselines and its tensors") {
  const TemporaryFolder folder;
  const auto node = OpenNode(folder.path());
  {
    FakeRank rank(*node, Named("first"), 3);
    for (uint64_t step = 0; step < 200; ++step) rank.Send(CleanStep(step, 1, 3));
  }
  const Seconds later = Now() + 10;
  node->Tick(later);
  REQUIRE(TensorsInMemory(*node) == 0);
  FakeRank rank(*node, Named("first"), 2, later);
  rank.Send(CleanStep(200, 100, 2), later);
  node->Tick(later);
  const Stored stored(folder.path());
  REQUIRE(stored.incidents.size() == 2);
  REQUIRE(stored.incidents[0].healed);
  REQUIRE(stored.incidents[1].kind == IncidentKind::kGradSpike);
  REQUIRE(stored.history.Recorded(199).value_or(daemon::ClosedStep{}).tensors.size() == 3);
}

TEST_CASE("the next attempt closes an incident, however late it starts") {
  const TemporaryFolder folder;
  auto node = OpenNode(folder.path());
  if (GENERATE(true, false)) {
    RunWhole(*node, Named("first"), BadStep(0, true), Now());
  } else {
    FakeRank(*node, Named("first"), 0, Now()).Send(CleanStep(0), Now());
  }
  const Seconds later = Now() + Node::kForgetAfter + 1;
  node->Tick(later);
  REQUIRE(Stored(folder.path()).incidents.at(0).open);
  RunWhole(*node, Named("first", "unrelated"), CleanStep(0), later);
  REQUIRE(Stored(folder.path()).stores->attempts().front()->Incidents().at(0).open);
  RunWhole(*node, Named("second"), CleanStep(0), later);
  const auto incidents = Stored(folder.path()).stores->attempts().front()->Incidents();
  REQUIRE(incidents.size() == 1);
  REQUIRE_FALSE(incidents[0].open);
  REQUIRE_FALSE(incidents[0].healed);
}

TEST_CASE("an attempt that outlives the next one's start does not stay open for ever") {
  const TemporaryFolder folder;
  const auto node = OpenNode(folder.path());
  {
    FakeRank lingering(*node, Named("first"), 0, Now());
    lingering.Send(BadStep(0, true), Now());
    RunWhole(*node, Named("second"), CleanStep(0), Now());
  }
  node->Tick(Now() + Node::kForgetAfter + 1);
  const auto incidents = Stored(folder.path()).stores->attempts().front()->Incidents();
  REQUIRE(incidents.size() == 2);
  for (const daemon::Incident& incident : incidents) REQUIRE_FALSE(incident.open);
}

TEST_CASE("an attempt on other nodes closes an incident for whoever reads both") {
  const TemporaryFolder folders[2];
  RunWhole(*OpenNode(folders[0].path()), Named("first"), BadStep(0, true), 0);
  RunWhole(*OpenNode(folders[1].path()), Named("second"), CleanStep(0), 0);
  REQUIRE(Stored(folders[0].path()).incidents.at(0).open);
  const auto both = daemon::Stores::Open({folders[1].path(), folders[0].path()}).value();
  REQUIRE_FALSE(both->attempts().front()->Incidents().at(0).open);
}

TEST_CASE("after the clock goes back, the attempt that came last is the latest") {
  const TemporaryFolder folder;
  const TemporaryFolder only_first;
  for (const TemporaryFolder* each : {&folder, &only_first}) {
    RunWhole(*OpenNode(each->path()), Named("first"), CleanStep(0, 5), 0);
    SetClockBack(each->path());
  }
  const auto node = OpenNode(folder.path());
  node->NoteLaunch({.failure = "exited with status 1"}, 0);
  REQUIRE(Stored(folder.path()).incidents.empty());

  RunWhole(*node, Named("second"), CleanStep(0, 7), 0);
  REQUIRE(Stored(folder.path()).history.row().name == "second");
  const auto both = daemon::Stores::Open({only_first.path(), folder.path()}).value();
  REQUIRE(both->attempts().back()->row().name == "second");
}

TEST_CASE("an old attempt that reports again does not become the latest") {
  const TemporaryFolder folder;
  const auto node = OpenNode(folder.path());
  RunWhole(*node, Named("first"), CleanStep(0, 5), Now());
  const Seconds later = Now() + Node::kForgetAfter + 1;
  node->Tick(later);
  RunWhole(*node, Named("second"), CleanStep(0, 7), later);
  RunWhole(*node, Named("first"), CleanStep(0, 5), later);
  REQUIRE(Shows(*node, R"(grad_norm{training_job="job"} 7)"));
}

}  // namespace
}  // namespace gradwatch::testing

#include <fstream>

#include "daemon/live/job.h"
#include "daemon/serve/metrics.h"
#include "daemon/store/mounts.h"
#include "shim/send/link.h"
#include "tests/daemon/fake_rank.h"
#include "tests/daemon/live_daemon.h"

namespace gradwatch::testing {
namespace {

using daemon::Merger;

TEST_CASE("a step closes when all have reported, and a step sent twice counts once") {
  const TemporaryFolder folder;
  const auto node = OpenNode(folder.path());
  FakeRank first(*node, HelloOf(0));
  first.Send(CleanStep(0));
  REQUIRE(Shows(*node, R"(steps_total{training_job="job"} 0)"));
  FakeRank(*node, HelloOf(1)).Send(CleanStep(0));
  FakeRank(*node, HelloOf(1)).Send(CleanStep(0));
  first.Send(CleanStep(0));
  node->Tick(10);
  REQUIRE(Shows(*node, R"(steps_total{training_job="job"} 1)"));
  REQUIRE_FALSE(Stored(folder.path()).steps.at(0).partial);
}

TEST_CASE("at its deadline a step closes as partial; a late record amends the origin alone") {
  const TemporaryFolder folder;
  const auto node = OpenNode(folder.path());
  FakeRank victim(*node, HelloOf(0));
  FakeRank culprit(*node, HelloOf(1));
  victim.Send(BadStep(0, false));
  node->Tick(Merger::kDeadline - 0.1);
  REQUIRE(Stored(folder.path()).steps.empty());
  node->Tick(Merger::kDeadline);
  REQUIRE(Stored(folder.path()).steps.at(0).partial);
  REQUIRE(Stored(folder.path()).incidents.at(0).origin.elsewhere());

  culprit.Send(BadStep(0, true), 5);
  const daemon::Origin origin = Stored(folder.path()).incidents.at(0).origin.Named();
  REQUIRE(origin.ranks == std::vector<uint32_t>{1});
  REQUIRE(origin.host == "host1");
  REQUIRE(Shows(*node, R"(overflow_steps_total{training_job="job"} 1)"));
}

TEST_CASE("a node that only received the NaN names nobody, and the merged stores name the rank") {
  const TemporaryFolder folders[2];
  for (const uint32_t rank : {0, 1}) {
    const auto node = OpenNode(folders[rank].path());
    FakeRank(*node, HelloOf(rank, 2, 1)).Send(BadStep(0, rank == 1));
  }
  REQUIRE(Stored(folders[0].path()).incidents.at(0).origin.Named().ranks.empty());
  const auto both = daemon::Stores::Open({folders[0].path(), folders[1].path()}).value();
  const std::vector<daemon::Incident> incidents = both->attempts().at(0)->Incidents();
  REQUIRE(incidents.size() == 1);
  REQUIRE(incidents[0].origin.Named().tensor == "blocks.3");
}

TEST_CASE("after a restart, waiting records close and an open incident carries on") {
  const TemporaryFolder folder;
  for (const uint64_t from : {0, 2}) {
    const auto node = OpenNode(folder.path());
    FakeRank first(*node, HelloOf(0));
    FakeRank second(*node, HelloOf(1));
    for (uint64_t step = from; step < from + 3; ++step) first.Send(BadStep(step, false));
    for (uint64_t step = from; step < from + 2; ++step) second.Send(BadStep(step, true));
  }
  const Stored stored(folder.path());
  REQUIRE(stored.steps.size() == 4);
  REQUIRE(stored.incidents.size() == 1);
  REQUIRE(stored.incidents[0].first.step == 0);
  REQUIRE(stored.incidents[0].last.step == 3);
}

TEST_CASE("one bad step stays visible for minutes, and no gauge becomes NaN") {
  const TemporaryFolder folder;
  const auto node = OpenNode(folder.path());
  FakeRank rank(*node, HelloOf(0, 2, 1));
  rank.Send(CleanStep(0, 9));
  rank.Send(BadStep(1, true));
  REQUIRE(Shows(*node, R"(grad_norm{training_job="job"} 9)"));
  for (uint64_t step = 2; step < 40; ++step) rank.Send(CleanStep(step, 2), 1);
  REQUIRE(Shows(*node, R"(grad_norm_peak{training_job="job"} 9)"));
  const std::string active =
      R"(incident_active{training_job="job",kind="overflow",severity="critical"})";
  REQUIRE(Shows(*node, active + " 1", daemon::kIncidentHold - 1));
  REQUIRE(Shows(*node, active + " 0", daemon::kIncidentHold + 1));
}

TEST_CASE("the store keeps to its cap, and keeps an incident and its flight record longest") {
  constexpr uint64_t kCap = 2 << 20;
  const uint32_t tensors = GENERATE(100, 200);  // In the database, and in the record file.
  const TemporaryFolder folder;
  const int64_t steps = tensors == 100 ? 30'000 : 3000;
  auto node = OpenNode(folder.path(), kCap);
  {
    FakeRank rank(*node, HelloOf(0, 2, 1), tensors);
    for (int64_t step = 0; step < steps;) {
      Batch batch;
      for (int i = 0; i < 50; ++i, ++step) {
        batch.steps.push_back(
            EncodeStep(step == 500 ? BadStep(step, true) : CleanStep(step, 1, tensors)));
      }
      REQUIRE_OK(rank.Try(batch));
    }
  }
  node.reset();
  uintmax_t bytes = 0;
  for (const auto& file : std::filesystem::directory_iterator(folder.path())) {
    bytes += file.file_size();
  }
  REQUIRE(bytes < kCap * 5 / 4);
  const Stored stored(folder.path());
  REQUIRE(stored.incidents.at(0).first.step == 500);
  REQUIRE(stored.steps.back().step == steps - 1);
  for (uint64_t step = 400; step <= 500; ++step) REQUIRE(stored.history.Recorded(step).has_value());
}

TEST_CASE("jobs share a daemon, and one that has finished leaves the metrics but not the store") {
  const TemporaryFolder folder;
  const auto node = OpenNode(folder.path());
  const Seconds start = Now();
  Hello other = HelloOf(0, 2, 1);
  other.job = "other";
  FakeRank running(*node, other);
  running.Send(CleanStep(0, 5), start);
  REQUIRE_OK(FakeRank(*node, HelloOf(0, 2, 1))
                 .Try({.steps = {EncodeStep(CleanStep(0, 3))}, .goodbye = Goodbye{}}, start));
  node->Tick(start + daemon::Node::kForgetAfter - 1);
  REQUIRE(Shows(*node, R"(grad_norm{training_job="job"} 3)"));
  node->Tick(start + daemon::Node::kForgetAfter + 1);
  REQUIRE(daemon::RenderMetrics(*node, 0).find(R"("job")") == std::string::npos);
  REQUIRE(Shows(*node, R"(grad_norm{training_job="other"} 5)"));
  REQUIRE(Stored(folder.path()).steps.size() == 1);
}

TEST_CASE("a folder's file system is that of the innermost and latest mount") {
  const TemporaryFolder folder;
  const std::string table = folder.path() + "/mounts";
  std::ofstream(table) << "root / fuse.fuse-overlayfs rw 0 0\n"
                          "server:/ /gw-home nfs4 rw 0 0\n"
                          "disk /gw-home/local ext4 rw 0 0\n"
                          "disk /gw\\040scratch xfs rw 0 0\n"
                          "mds:/ /gw\\040scratch lustre rw 0 0\n";
  std::filesystem::create_directory_symlink("/", folder.path() + "/link");
  const auto type = [&](const std::string& path) {
    return daemon::NetworkFileSystemOf(path, table.c_str()).value_or("local");
  };
  REQUIRE(type("/gw-home/me/new") == "nfs4");
  REQUIRE(type(folder.path() + "/link/gw-home") == "nfs4");
  REQUIRE(type("/gw scratch/") == "lustre");
  for (const char* path : {"/gw-home/local/me", "/gw-homework", "/gw-home/../var"}) {
    REQUIRE(type(path) == "local");
  }
}

TEST_CASE("quick restarts record an attempt's lost ranks once, and close them") {
  const TemporaryFolder folder;
  const auto node = OpenNode(folder.path());
  for (const char* attempt : {"first", "second", "third"}) {
    Hello hello = HelloOf(0, 2, 1);
    hello.attempt = attempt;
    FakeRank(*node, hello, 0, Now()).Send(CleanStep(0), Now());
  }
  const Stored stored(folder.path());
  const std::vector<daemon::Incident> incidents = stored.stores->attempts().front()->Incidents();
  REQUIRE(incidents.size() == 1);
  REQUIRE(incidents[0].kind == daemon::IncidentKind::kRankLost);
  REQUIRE_FALSE(incidents[0].open);
}

TEST_CASE("a client cannot write into an attempt without its key") {
  const TemporaryFolder folder;
  const auto node = OpenNode(folder.path());
  const FakeRank owner(*node, HelloOf(0));
  Hello intruder = HelloOf(1);
  intruder.key = "guess";
  REQUIRE(absl::IsPermissionDenied(FakeRank(*node, intruder).greeting));
}

TEST_CASE("a malformed record ends that stream only") {
  const LiveDaemon daemon;
  constexpr std::chrono::seconds kPatience(30);
  const auto exchange = [&](shim::Link& link, const Batch& batch) {
    REQUIRE_OK(link.Poll(kPatience));
    link.Send(batch);
    return link.Poll(kPatience);
  };
  const auto good = shim::Link::Open(daemon.address).value();
  REQUIRE_OK(exchange(*good, {.hello = HelloOf(0, 2, 1)}));

  Hello other = HelloOf(0, 2, 1);
  other.job = "bad \xff";
  const std::vector<std::pair<Batch, std::string>> wrongs = {
      {{.hello = other, .steps = {"\xff\xff"}}, "not a gradwatch.v1.Step"},
      {{.hello = other, .steps = {EncodeStep(CleanStep(0, 1, 3))}}, "more rows than tensors"},
      {{.steps = {EncodeStep(CleanStep(0))}}, "one hello"},
      {{.hello = HelloOf(5)}, "rank 5 of 2"},
      {{.hello = other, .tensors = {{std::string(600, 'x')}}}, "the limit is 512"}};
  for (const auto& [batch, cause] : wrongs) {
    const absl::Status status = exchange(*shim::Link::Open(daemon.address).value(), batch);
    CAPTURE(status.ToString());
    REQUIRE(status.message().find(cause) != absl::string_view::npos);
  }
  REQUIRE_OK(exchange(*good, {.steps = {EncodeStep(CleanStep(0))}}));
  REQUIRE(Shows(*daemon.node, R"(steps_total{training_job="job"} 1)"));
  REQUIRE(Shows(*daemon.node, "streams_refused_total 5"));
}

}  // namespace
}  // namespace gradwatch::testing

#include "proto/codec.h"

#include <random>

#include "absl/strings/ascii.h"
#include "base/text.h"
#include "gradwatch/v1/ingest.pb.h"
#include "proto/address.h"
#include "tests/catch.h"

namespace gradwatch {
namespace {

Observation Sample(uint32_t tensor, int64_t count, double unit) {
  return {tensor, DType::kBFloat16, true,
          Summary{.count = count,
                  .zeros = count - 1,
                  .near_zero = count - 1,
                  .underflow = count / 2,
                  .mean = -unit,
                  .abs_mean = 2 * unit,
                  .std = 3 * unit,
                  .min = -4 * unit,
                  .max = 5 * unit,
                  .abs_min = unit / 2,
                  .abs_argmin = count - 2,
                  .abs_argmax = count - 3,
                  .fingerprint = 0xFEDCBA98}};
}

StepRecord SampleRecord() {
  StepRecord record{.sequence = 7,
                    .step = -3,
                    .vote = Vote{.voters = 2, .loss = 1.5},
                    .observations = {Sample(2, 1000, 0.25), Sample(0, 50, 1e200),
                                     Sample(1, 1 << 30, 1e-60), Observation{3}},
                    .absent = {4},
                    .origin = RankOrigin{Basis::kMade, Phase::kBackward, "blocks.1", 9, 2, 0}};
  record.updates = {{4, {1000, 0.5, 1e-90, 1e90, 2}}, {0, {}}};
  record.obstacles = {.no_optimizer = {1, 4}, .zero_rate = {2}, .indirect = {0, 3}};
  record.objective = Objective::kLikelyOther;
  record.outlier = {1.5, 9, "blocks.1", 20, 2, {1, 4, 3, "id=7"}, {{"id=7", 0.25}}, true, true};
  record.audit = {9, 6, "blocks.0", "blocks.1[up]", true};
  record.scalars = {{"reward", -1e300, true}, {"kl", NAN}};
  record.batch = {0xFEDCBA98, 8, 4};
  record.evaluation = record.origin;
  record.observations[1].summary.nan = 2;
  record.observations[1].summary.first_nonfinite = 0;
  return record;
}

TEST_CASE("the table of kinds has the wire's names and values") {
  for (const KindInfo& info : std::span(kKinds).subspan(1)) {
    const std::string wire = v1::Kind_Name(static_cast<v1::Kind>(info.kind));
    REQUIRE(absl::AsciiStrToLower(wire) == "kind_" + std::string(info.name));
  }
}

TEST_CASE("a type from a later release is not taken for float32") {
  v1::Step step;
  REQUIRE(step.ParseFromString(EncodeStep(SampleRecord())));
  step.mutable_summaries()->mutable_format()->at(0) = 99;
  const StepRecord got = DecodeStep(step.SerializeAsString(), 5).value();
  REQUIRE_FALSE(got.observations[0].known_dtype);
  REQUIRE(got.observations[1].known_dtype);
}

TEST_CASE("a step survives the wire, with values beyond a float's range") {
  const StepRecord sent = SampleRecord();
  const StepRecord got = DecodeStep(EncodeStep(sent), 5).value();
  REQUIRE(EncodeStep(got) == EncodeStep(sent));
  REQUIRE(got.step == -3);
  REQUIRE((got.outlier == sent.outlier && got.scalars.size() == 2 && got.audit && got.batch));
  REQUIRE_FALSE(got.vote->grad_norm.has_value());
  for (size_t i = 0; i < sent.observations.size(); ++i) {
    REQUIRE((got.observations[i].summary == sent.observations[i].summary));
    REQUIRE(got.observations[i].scaled == sent.observations[i].scaled);
  }
  REQUIRE_FALSE(DecodeStep(EncodeStep(sent), 4).ok());
}

TEST_CASE("updates, obstacles and the objective survive the wire") {
  StepRecord sent = SampleRecord();
  const StepRecord got = DecodeStep(EncodeStep(sent), 5).value();
  REQUIRE(got.updates.size() == 2);
  REQUIRE(got.updates[0].tensor == 4);
  REQUIRE((got.updates[0].sums == sent.updates[0].sums));
  REQUIRE(got.obstacles->no_optimizer == sent.obstacles->no_optimizer);
  REQUIRE(got.obstacles->zero_rate == sent.obstacles->zero_rate);
  REQUIRE(got.obstacles->indirect == sent.obstacles->indirect);
  REQUIRE(got.objective == Objective::kLikelyOther);

  sent.updates[0].sums.surprise = NAN;
  REQUIRE(std::isnan(DecodeStep(EncodeStep(sent), 5)->updates[0].sums.surprise));
  // Having found no obstacle is not the same as not having looked.
  sent.obstacles.emplace();
  REQUIRE(DecodeStep(EncodeStep(sent), 5)->obstacles.has_value());
  sent.obstacles.reset();
  REQUIRE_FALSE(DecodeStep(EncodeStep(sent), 5)->obstacles.has_value());
  sent.objective = static_cast<Objective>(99);  // From a later release.
  REQUIRE(DecodeStep(EncodeStep(sent), 5)->objective == Objective::kUnknown);
}

TEST_CASE("updates and obstacles that no rank could have sent are refused") {
  const auto refused = [](auto damage) {
    StepRecord record = SampleRecord();
    damage(record);
    return !DecodeStep(EncodeStep(record), 5).ok();
  };
  REQUIRE(refused([](StepRecord& record) { record.updates[0].tensor = 5; }));
  REQUIRE(refused([](StepRecord& record) { record.updates[0].sums.count = -1; }));
  REQUIRE(refused([](StepRecord& record) { record.updates.resize(6); }));
  for (const auto ids : {&Obstacles::no_optimizer, &Obstacles::zero_rate, &Obstacles::indirect}) {
    REQUIRE(refused([&](StepRecord& record) { *record.obstacles.*ids = {5}; }));
    REQUIRE(refused([&](StepRecord& record) { (*record.obstacles.*ids).resize(6); }));
  }
}

TEST_CASE("a row takes at most 64 bytes, even with every count at its widest") {
  StepRecord record;
  for (uint32_t i = 0; i < 1000; ++i) record.observations.push_back(Sample(60'000 + i, 1 << 28, 1));
  REQUIRE(EncodeStep(record).size() <= 64 * record.observations.size());
}

TEST_CASE("a damaged step is refused, or else is sound") {
  std::mt19937 random(5);
  const std::string good = EncodeStep(SampleRecord());
  int refused = 0;
  for (int round = 0; round < 20'000; ++round) {
    std::string bytes = good.substr(0, round % 10 == 0 ? 1 + random() % good.size() : good.size());
    for (int i = 0; i <= round % 3; ++i)
      bytes[random() % bytes.size()] = static_cast<char>(random());
    const absl::StatusOr<StepRecord> record = DecodeStep(bytes, 5);
    refused += record.ok() ? 0 : 1;
    if (!record.ok()) continue;
    for (const Observation& observation : record->observations) {
      REQUIRE(observation.tensor < 5);
      REQUIRE(observation.summary.finite() >= 0);
      REQUIRE(std::isfinite(observation.summary.norm()));
    }
    for (const Update& update : record->updates) {
      REQUIRE((update.tensor < 5 && update.sums.count >= 0));
    }
  }
  REQUIRE(refused > 1000);
}

TEST_CASE("names become printable, and long ones stay distinct") {
  REQUIRE(Printable("naïve 模型 🙂") == "naïve 模型 🙂");
  REQUIRE(Printable("a\n\x1b[\xff\xc0\x80\xed\xa0\x80\xc2\x9b\xe2") ==
          R"(a\x0a\x1b[\xff\xc0\x80\xed\xa0\x80\xc2\x9b\xe2)");
  const std::string stem(600, 'x');
  REQUIRE(Shortened(stem + "a").size() == kMaxNameBytes);
  REQUIRE(Shortened(stem + "a") != Shortened(stem + "b"));
}

TEST_CASE("addresses") {
  REQUIRE(Address::Parse("unix:///run/a.sock")->path == "/run/a.sock");
  REQUIRE(Address::Parse("[::1]:80")->ToString() == "[::1]:80");
  REQUIRE(Address::Parse("127.1.2.3:80")->is_loopback());
  REQUIRE_FALSE(Address::Parse("127.example.org:80")->is_loopback());
  for (const char* wrong : {"", "unix:", ":80", "host:", "host:65536", "http://host:80"}) {
    REQUIRE_FALSE(Address::Parse(wrong).ok());
  }
}

}  // namespace
}  // namespace gradwatch

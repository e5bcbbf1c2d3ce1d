// Seeded fuzzing of the parsers: whatever the bytes, they end, and what they accept is sound.
#include <cmath>
#include <cstdio>
#include <random>

#include "base/units.h"
#include "daemon/replay/numbers.h"
#include "daemon/replay/replayer.h"
#include "daemon/rules/config.h"
#include "tests/catch.h"

namespace gradwatch::daemon {
namespace {

std::string Mutated(std::string text, std::mt19937& random) {
  constexpr std::string_view kPieces[] = {
      "\"", ",",     ";",    "\n",  "\r", "{", "}", "[",        "]",    ":",
      "\\", "\x1b[", "e308", "nan", "-",  ".", " ", "\xff\xfe", "loss", "99999999999999999999"};
  for (uint32_t edits = 1 + random() % 4; edits > 0 && !text.empty(); --edits) {
    const size_t at = random() % text.size();
    switch (random() % 5) {
      case 0:
        text[at] = static_cast<char>(random());
        break;
      case 1:
        text.erase(at, random() % 9);
        break;
      case 2:
        text.resize(at + 1);
        break;
      default:
        text.insert(at, kPieces[random() % std::size(kPieces)]);
    }
  }
  return text;
}

TEST_CASE("damaged logs are read or refused", "[fuzz]") {
  const std::string seeds[] = {
      "run 1\nstep,loss,grad_norm\n1,2.5,0.5\n2,\"2.25\",1e5\n3,nan,inf\n4,2,0\n",
      "step;loss;note\n1;2,5;\"a\nb\"\n1.000;1.002,5;\n",
      "{\"step\": 1, \"t\": {\"loss\": 2.5}, \"l\": [1]}\n{'step': 2, 't': {'loss': NaN}}\n",
      R"({"log_history": [{"step": 1, "loss": 2, "s": "\"}"}, {"step": 2, "loss": 3}]})",
      "\x1b[31mstep: 1/9 | loss: 1.2E+01 | grad norm: 3\ns:2 trl:4\nstep: 1,000 | loss: nan\n",
      "Epoch 1\nTrain: [1][5/9] loss (x 1) loss tensor(2)\n[val] loss 3\nTrain: [2][5/9] loss 1\n",
      "Steps: 5%|# | 1/20 [00:01, loss=2]\rSteps: 10%|## | 2/20 [00:02, loss=1]\n",
      "5it [00:01, 2it/s, loss=2]\r1|6|Loss: 1: 9%|#| 1.2k/9k [00:02<00:03, 2it/s]\r",
      "Epoch 1/2\n1/2 [=>.] - ETA: 1s - loss: 3\b\r2/2 - 1s - loss: 2\n3/Unknown - 1s - loss: 1\n",
      "step:500 loss:3\nstep:1K loss:2\nstep:2K loss:2\nstep:2K loss:1\n[rank1] step:1.5M loss:1\n",
      "| loss | 2 |\n| step | 1 |\n--\n| loss | 1 |\n| step | 2 |\n",
      R"({"loss": {"start_step": 1, "values": [2, NaN]}, "grad_norm": {"1": 3, "2": null}})",
      R"([{"stream_name": "stdout", "data": "{'loss': [2]}\n{'loss': np.float32(1)}"}])"};
  const char* const more = std::getenv("GRADWATCH_FUZZ_ROUNDS");  // NOLINT(concurrency-mt-unsafe)
  std::mt19937 random(6);
  const Settings settings;
  int accepted = 0;
  for (int round = 0; round < (more == nullptr ? 10'000 : std::atoi(more)); ++round) {
    std::string text = Mutated(seeds[round % std::size(seeds)], random) + " ";
    CAPTURE(text);
    std::FILE* const file = fmemopen(text.data(), text.size() - round % 2, "r");
    Replayer replayer("job", settings);
    uint64_t rows = 0;
    const absl::StatusOr<LogAccount> account = ReadLog(file, {}, [&](const LogRow& row) {
      ++rows;
      REQUIRE((row.values[kLossRole] || row.values[kNormRole]));
      return replayer.Add(row);
    });
    std::fclose(file);
    REQUIRE((account.ok() ? account->rows == rows : !account.status().message().empty()));
    REQUIRE(replayer.Finish().empty() == (rows == 0));
    accepted += account.ok() ? 1 : 0;
  }
  REQUIRE(accepted > 1000);
}

TEST_CASE("damaged configs are read, or refused with a line", "[fuzz]") {
  std::mt19937 random(7);
  for (int round = 0; round < 5000; ++round) {
    const std::string text = Mutated(
        "stall_after: 2m\nsilence: [stall]\njobs:\n  a*:\n    severity: {stall: info}\n", random);
    CAPTURE(text);
    const absl::StatusOr<Config> config = Config::Parse(text, "f");
    REQUIRE((config.ok() ? config->For("ab")[{"stall_after", 1}] > 0
                         : config.status().message().substr(0, 8) == "f, line "));
  }
}

TEST_CASE("a time is understood whole, or refused") {
  const std::pair<const char*, Seconds> understood[] = {
      {"90", 90},       {"1e3", 1000},          {"1.5s", 1.5},
      {".5m", 30},      {"250ms", 0.25},        {"1min", 60},
      {"1 hour", 3600}, {"1h30m", 5400},        {" 1h 30 min ", 5400},
      {"1d", 86'400},   {"2 weeks", 1'209'600}, {"inf", INFINITY}};
  for (const auto& [text, seconds] : understood) {
    CAPTURE(text);
    REQUIRE(ParseSeconds(text).value_or(0) == seconds);
  }
  for (const char* text : {"",     "s",    "0",      "0s",    "-5s", "1h-5m",       "nan",  "nans",
                           "0x10", "1e",   "1e999",  "1M",    "1y",  "1 fortnight", "1h30", "30 1h",
                           "1:30", "1,5s", "1.2.3s", "1_000", "5s!", "1GiB"}) {
    CAPTURE(text);
    REQUIRE_FALSE(ParseSeconds(text).ok());
  }
}

TEST_CASE("a size is understood whole, or refused") {
  constexpr uint64_t kMiB = 1 << 20;
  const std::pair<const char*, uint64_t> understood[] = {
      {"1048576", kMiB},       {"1048576B", kMiB},         {"2048k", 2'048'000},
      {"512 MB", 512'000'000}, {"010M", 10'000'000},       {"1.5GiB", 1536 * kMiB},
      {"2Gi", 2048 * kMiB},    {"0.5tb", 500'000'000'000}, {"2.147483648e+09", 2048 * kMiB}};
  for (const auto& [text, bytes] : understood) {
    CAPTURE(text);
    REQUIRE(ParseBytes(text).value_or(0) == bytes);
  }
  for (const char* text : {"", "GiB", "2", "999kB", "2PiB", "-1GiB", "inf", "nanGiB", "1,5GiB",
                           "2 gigs", "2Gbit", "2iB", "2GiB/s", "1G512M", "2000000s"}) {
    CAPTURE(text);
    REQUIRE_FALSE(ParseBytes(text).ok());
  }
}

TEST_CASE("a config's units are understood or refused") {
  REQUIRE(Config::Parse("stall_after: 1d", "f")->For("a")[{"stall_after", 1}] == 86'400);
  for (const char* text : {"stall_after: 1 year", "jobs: {a: {stall_after: 5 mns}}",
                           "divergence_steps: 30k", "headroom_share: 0.5%"}) {
    CAPTURE(text);
    REQUIRE_FALSE(Config::Parse(text, "f").ok());
  }
}

TEST_CASE("numbers as they are written") {
  REQUIRE(ParseNumber("1.234,5", ',').value() == 1234.5);
  REQUIRE(ParseNumber("\xE2\x88\x92"
                      "1,5E-03",
                      ',')
              .value() == -1.5e-3);
  REQUIRE(std::isnan(ParseNumber("-nan(ind)", '.').value()));
  REQUIRE(ParseStep("12.000/50.000", ',').value() == 12'000);
  REQUIRE(ParseNumber("tensor([2.5], device='cuda:0')", '.').value() == 2.5);
  REQUIRE_FALSE(ParseNumber("tensor([2.5, 3.5])", '.').has_value());
  REQUIRE_FALSE(ParseNumber("0,125", '.').has_value());
  REQUIRE_FALSE(ParseNumber("1.25", ',').has_value());
  REQUIRE_FALSE(DecimalMarkOf("1,250").has_value());
}

}  // namespace
}  // namespace gradwatch::daemon

// The table of kernel tests for summaries. It runs on every Highway target, emulated CUDA and a
// real GPU.
#include <cmath>
#include <deque>
#include <functional>
#include <random>

#include "kernels/format.h"
#include "tests/catch.h"
#include "tests/kernels/device.h"
#include "tests/kernels/oracle.h"

namespace gradwatch::testing {
namespace {

// Tensors that are summarized together, as a step's gradients are.
class Cases {
 public:
  Elements& Add(DType dtype, int64_t count, const std::function<long double(int64_t)>& value,
                int64_t offset = 0) {
    Elements& elements = memory_.emplace_back(dtype, count, offset);
    for (int64_t i = 0; i < count; ++i) elements.Set(i, value(i));
    readings.push_back({elements.view()});
    return elements;
  }

  enum class Kind { kChosen, kSweep };

  void RequireAgreementEverywhere(Kind kind = Kind::kChosen) const {
    std::vector<Summary> expected(readings.size());
    std::transform(readings.begin(), readings.end(), expected.begin(), Expected);
    std::vector<Summary> in_memory_order = expected;
    for (size_t i = 0; i < readings.size(); ++i) {
      if (readings[i].any_order) in_memory_order[i] = ExpectedInMemoryOrder(readings[i]);
    }
    for (const Device& device : Devices()) {
      const size_t every = kind == Kind::kSweep ? device.thinning : 1;
      std::vector<Reading> taken;
      for (size_t i = 0; i < readings.size(); i += every) taken.push_back(readings[i]);
      const std::vector<Summary> got = device.summarize(taken);
      for (size_t i = 0; i < taken.size(); ++i) {
        CAPTURE(device.name, i * every, taken[i].view.dtype, taken[i].view.count);
        Summary right = expected[i * every];
        for (const auto index : kIndices) {
          if (got[i].*index == in_memory_order[i * every].*index) right.*index = got[i].*index;
        }
        RequireAgreement(got[i], right);
      }
    }
  }

  double Normal() { return std::normal_distribution<double>()(random); }

  std::vector<Reading> readings;
  std::mt19937_64 random{1};

 private:
  std::deque<Elements> memory_;
};

TEST_CASE("every length and misalignment") {
  Cases cases;
  for (const DType dtype : kAllDTypes) {
    for (int64_t count = 0; count <= 140; ++count) {
      for (const int64_t offset : {0, 1, 3, 7}) {
        // Mostly of one sign, which padding with zeros would spoil.
        const double center = count % 3 == 0 ? 0 : count % 3 == 1 ? 5 : -5;
        cases.Add(
            dtype, count, [&](int64_t) { return center + cases.Normal(); }, offset);
      }
    }
  }
  cases.RequireAgreementEverywhere(Cases::Kind::kSweep);
}

TEST_CASE("lengths around the boundaries of runs and chunks") {
  Cases cases;
  for (const DType dtype : kAllDTypes) {
    for (const int64_t boundary : {1024, 2048, 16384, 32768, 65536, 3 * 65536}) {
      for (const int64_t past : {-1, 0, 1}) {
        const auto value = [&](int64_t i) {
          return i % 5000 == 4999 ? 0 : cases.Normal() * std::exp(3 * cases.Normal()) * 1e-3;
        };
        cases.Add(dtype, boundary + past, value, past + 1);
        cases.readings.back().scale.host = past == 0 ? 1024 : 1;
      }
    }
  }
  cases.RequireAgreementEverywhere(Cases::Kind::kSweep);
}

TEST_CASE("every bit pattern of the 8-bit and 16-bit formats, among ordinary values") {
  Cases cases;
  for (const DType dtype : kAllDTypes) {
    if (SizeOf(dtype) > 2) continue;
    const int64_t patterns = int64_t{1} << 8 * SizeOf(dtype);
    Elements& all = cases.Add(dtype, patterns, [](int64_t) { return 0; });
    for (int64_t bits = 0; bits < patterns; ++bits) all.SetBits(bits, bits);
    // Neighbours together, so that each pattern weighs in the sums.
    for (int64_t first = 0; first < patterns; first += 256) {
      const auto* const data = static_cast<const char*>(all.view().data) + first * SizeOf(dtype);
      cases.readings.push_back({TensorView::Contiguous(data, dtype, 256)});
    }
  }
  cases.RequireAgreementEverywhere();
}

TEST_CASE("every bit pattern of the 8-bit and 16-bit formats, on its own") {
  for (const DType dtype : kAllDTypes) {
    if (SizeOf(dtype) > 2) continue;
    Cases cases;
    // An emulated device has had them all above.
    const int64_t every = Devices().front().thinning > 1 ? 101 : 1;
    for (int64_t bits = 0; bits < int64_t{1} << 8 * SizeOf(dtype); bits += every) {
      cases.Add(dtype, 2, [](int64_t) { return 0; }).SetBits(bits % 2, bits);
    }
    cases.RequireAgreementEverywhere(Cases::Kind::kSweep);
  }
}

TEST_CASE("values that a plain fp32 sum gets wrong") {
  Cases cases;
  constexpr int64_t kCount = 70'001;
  for (const DType dtype : kAllDTypes) {
    const long double largest = LargestFinite(dtype);
    const long double smallest = Decode(dtype, 1);
    const long double next = Decode(dtype, Encode(dtype, 1.3) + 1);
    const std::vector<std::function<long double(int64_t)>> values = {
        [](int64_t) { return 300; },
        [](int64_t i) { return i % 2 == 0 ? 0.1 : -0.1; },
        [&](int64_t) { return 1 + 1e-4 * cases.Normal(); },
        [&](int64_t) { return -1 + 0.13 * cases.Normal(); },
        [&](int64_t i) { return i == 40'000 ? next : 1.3; },
        [&](int64_t i) { return i == 50'000 ? 1e20 : cases.Normal(); },
        [&](int64_t) { return 1e-30 * cases.Normal(); },
        [&](int64_t i) { return i % 3 == 0 ? -largest : largest; },
        [&](int64_t i) { return smallest * (i % 7); },
        [](int64_t i) { return i % 2 == 0 ? 0.0 : -0.0; },
    };
    for (const auto& value : values) cases.Add(dtype, kCount, value);
  }
  cases.RequireAgreementEverywhere();
}

TEST_CASE("non-finite values are counted apart, and the rest is still measured") {
  Cases cases;
  constexpr long double kBad[] = {NAN, INFINITY, -INFINITY, -NAN};
  for (const DType dtype : kAllDTypes) {
    for (const int64_t count : {1, 77, 66'000}) {
      cases.Add(dtype, count, [&](int64_t i) { return kBad[i % 4]; });
      cases.Add(dtype, count, [&](int64_t i) { return i == count - 1 ? NAN : cases.Normal(); });
      cases.Add(dtype, count, [&](int64_t i) { return i < count - 1 ? -INFINITY : -2; });
      cases.Add(dtype, count,
                [&](int64_t i) { return i % 9 == 5 ? kBad[i % 4] : 3 + 0.1 * cases.Normal(); });
    }
  }
  cases.RequireAgreementEverywhere();
}

TEST_CASE("any strides, with indices in logical order") {
  Cases cases;
  const auto below = [&](int64_t limit) { return static_cast<int64_t>(cases.random() % limit); };
  for (const DType dtype : kAllDTypes) {
    constexpr int64_t kMiddle = 30'000;
    const auto value = [&](int64_t i) {
      return i % 997 == 0 ? NAN : std::round(cases.Normal() * 4);
    };
    const char* const middle =
        static_cast<const char*>(cases.Add(dtype, 2 * kMiddle, value).view().data) +
        kMiddle * SizeOf(dtype);
    for (int round = 0; round < 40; ++round) {
      std::vector<int64_t> sizes(1 + round % 4);
      std::vector<int64_t> strides;
      for (int64_t& size : sizes) {
        size = 1 + below(sizes.size() == 4 ? 12 : 60);
        strides.push_back(below(3) == 0 ? below(2) : below(300) - 150);
      }
      const TensorView view = *TensorView::Strided(middle, dtype, sizes, strides);
      cases.readings.push_back({view});
      cases.readings.push_back({.view = view, .any_order = true});
    }
  }
  cases.RequireAgreementEverywhere(Cases::Kind::kSweep);
}

struct Layout {
  std::vector<int64_t> sizes;
  std::vector<int64_t> strides;
  int64_t offset = 0;  // Of the first element, from an aligned address.
};

Layout ChannelsLast(int64_t n, int64_t c, int64_t h, int64_t w) {
  return {{n, c, h, w}, {h * w * c, 1, w * c, c}};
}

// Read in any order, with NaN wherever the tensor is not. Each layout gets every format, and
// ordinary values, ties and non-finite values in turn.
void RequireAgreementInLayouts(const std::vector<Layout>& layouts) {
  Cases cases;
  int turn = 0;
  for (const Layout& layout : layouts) {
    int64_t lowest = 0;
    int64_t highest = 0;
    for (size_t dim = 0; dim < layout.sizes.size(); ++dim) {
      (layout.strides[dim] < 0 ? lowest : highest) += (layout.sizes[dim] - 1) * layout.strides[dim];
    }
    ++turn;
    for (const DType dtype : kAllDTypes) {
      Elements& elements = cases.Add(
          dtype, highest - lowest + 1, [](int64_t) { return NAN; }, layout.offset);
      const char* first = static_cast<const char*>(elements.view().data) - lowest * SizeOf(dtype);
      const TensorView view = *TensorView::Strided(first, dtype, layout.sizes, layout.strides);
      cases.readings.back() = {.view = view, .any_order = true};
      const int kind = ++turn % 3;
      for (int64_t i = 0; i < view.count; ++i) {
        double value = kind == 1 ? std::round(2 * cases.Normal()) : 1 + cases.Normal();
        if (kind == 2 && cases.random() % (view.count / 4 + 1) == 0) value = i % 2 ? NAN : INFINITY;
        elements.Set(view.OffsetOf(i) - lowest, value);
      }
    }
  }
  cases.RequireAgreementEverywhere();
}

TEST_CASE("permuted tensors, in any order") {
  RequireAgreementInLayouts({
      ChannelsLast(2, 1, 5, 7),
      ChannelsLast(2, 3, 2, 2),
      ChannelsLast(2, 3, 111, 113),
      ChannelsLast(3, 8, 9, 9),
      ChannelsLast(5, 17, 7, 3),
      ChannelsLast(3, 64, 20, 20),
      ChannelsLast(2, 100, 13, 15),
      ChannelsLast(40, 256, 3, 3),
      ChannelsLast(2, 2048, 3, 7),
      {{2, 24, 3, 5, 7}, {2520, 1, 840, 168, 24}, 1},  // channels_last_3d.
      {{300, 257}, {1, 300}, 3},                       // Transposes.
      {{2, 20'001}, {1, 2}},
      {{35'001, 2}, {1, 35'001}},
      {{2, 4, 33, 64}, {8448, 64, 256, 1}},  // Attention heads: the last dimension stays.
      {{3, 5, 7, 2, 4}, {1, 3, 15, 105, 210}},
  });
}

TEST_CASE("padded rows, in any order") {
  RequireAgreementInLayouts({
      {{500, 3}, {4, 1}},
      {{77, 31}, {33, 1}, 1},
      {{150, 64}, {192, 1}},
      {{70, 1000}, {1024, 1}},
      {{9, 1001}, {1003, 1}, 3},
      {{2, 50'257}, {50'304, 1}},
      {{3, 5, 200}, {1288, 256, 1}},
      {{1000, 40}, {1, 1024}},  // Permuted as well.
      {{2, 30, 9, 11}, {3200, 1, 352, 32}},
      {{3, 130, 10, 10}, {19'200, 1, 1920, 192}, 7},
  });
}

TEST_CASE("expanded, reversed and sliced tensors, in any order") {
  RequireAgreementInLayouts({
      {{40'000}, {0}},
      {{130, 300}, {0, 1}},
      {{300, 130}, {1, 0}},
      {{4, 64, 7, 7}, {64, 1, 0, 0}},  // The gradient of an average pool.
      {{5000}, {-1}},
      {{50, 200}, {-200, 1}},
      {{200, 50}, {1, -200}},
      {{90, 70}, {2, 180}},
      {{100, 100}, {1, 1}},
  });
}

TEST_CASE("the same input gives the same bits") {
  Cases cases;
  cases.Add(DType::kFloat32, 700'000, [&](int64_t) { return cases.Normal(); });
  cases.readings.push_back(cases.readings.back());
  for (const Device& device : Devices()) {
    const std::vector<Summary> first = device.summarize(cases.readings);
    REQUIRE((first[0] == first[1]));
    REQUIRE((first == device.summarize(cases.readings)));
  }
}

TEST_CASE("offsets past 2^32 elements", "[huge]") {
  constexpr int64_t kFar = (int64_t{1} << 31) + 3;
  Elements elements(DType::kFloat8E5M2, 2 * kFar + 2);
  elements.Set(kFar + 1, -8);
  elements.Set(2 * kFar, NAN);
  const int64_t sizes[] = {3, 2};
  const int64_t strides[] = {kFar, 1};
  Cases cases;
  cases.readings = {
      {*TensorView::Strided(elements.view().data, DType::kFloat8E5M2, sizes, strides)}};
  cases.RequireAgreementEverywhere();
}

TEST_CASE("a tensor of more than 2^31 elements", "[huge]") {
  constexpr int64_t kEdge = int64_t{1} << 31;
  Elements elements(DType::kFloat8E5M2, kEdge + 100'000);
  elements.Set(0, 3);
  elements.Set(kEdge + 70'000, -4);
  elements.Set(kEdge + 90'000, INFINITY);
  const Reading reading{elements.view()};
  const Summary got = Devices().front().summarize({&reading, 1}).front();
  REQUIRE(got.count == kEdge + 100'000);
  REQUIRE(got.zeros == got.count - 3);
  REQUIRE(got.abs_argmin == 1);
  REQUIRE(got.abs_argmax == kEdge + 70'000);
  REQUIRE(got.first_nonfinite == kEdge + 90'000);
  REQUIRE(got.norm() == Approx(5).epsilon(1e-5));

  // The fingerprint's weights repeat every 2^30 elements.
  Elements folded(DType::kFloat8E5M2, 100'000);
  folded.Set(0, 3);
  folded.Set(70'000, -4);
  folded.Set(90'000, INFINITY);
  REQUIRE(got.fingerprint == Expected({folded.view()}).fingerprint);
}

TEST_CASE("a transposed tensor of more than 2^32 elements", "[huge]") {
  const Device device = Devices().front();
  if (device.thinning > 1) return;  // An emulated device would take minutes.
  constexpr int64_t kRows = 4096;
  constexpr int64_t kColumns = (int64_t{1} << 20) + 3;
  Elements elements(DType::kFloat8E5M2, kRows * kColumns);
  elements.Set(0, 3);
  elements.Set((kColumns - 1) * kRows + kRows - 1, -4);
  elements.Set((kColumns - 2) * kRows + 5, INFINITY);
  const int64_t sizes[] = {kRows, kColumns};
  const int64_t strides[] = {1, kRows};
  const Reading reading{
      .view = *TensorView::Strided(elements.view().data, DType::kFloat8E5M2, sizes, strides),
      .any_order = true};
  const Summary got = device.summarize({&reading, 1}).front();
  REQUIRE(got.zeros == kRows * kColumns - 3);
  REQUIRE((got.abs_argmin == 1 || got.abs_argmin == kColumns));
  REQUIRE(got.abs_argmax == kRows * kColumns - 1);
  REQUIRE(got.first_nonfinite == 6 * kColumns - 2);
  const auto term = [](long double value, int64_t index) {
    const auto bits = static_cast<uint16_t>(Encode(DType::kFloat8E5M2, value) << 8);
    return fingerprint::Term(bits) * fingerprint::Power(index);
  };
  REQUIRE(got.fingerprint ==
          term(3, 0) + term(-4, got.abs_argmax) + term(INFINITY, got.first_nonfinite));
}

}  // namespace
}  // namespace gradwatch::testing

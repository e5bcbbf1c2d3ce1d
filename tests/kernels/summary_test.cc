#include <algorithm>
#include <cmath>
#include <random>

#include "kernels/cpu/summarize.h"
#include "tests/catch.h"
#include "tests/kernels/oracle.h"

namespace gradwatch::testing {
namespace {

Summary OfRange(const TensorView& view, int64_t start, int64_t end) {
  const char* const data = static_cast<const char*>(view.data) + start * SizeOf(view.dtype);
  return cpu::Summarize(Reading{TensorView::Contiguous(data, view.dtype, end - start)});
}

TEST_CASE("any split of a tensor, merged in any order, gives the same Summary") {
  std::mt19937_64 random(2);
  std::normal_distribution<double> normal;
  for (int round = 0; round < 600; ++round) {
    const DType dtype = kAllDTypes[round % 6];
    const auto count = static_cast<int64_t>(random() % (round % 50 == 0 ? 100'000 : 500));
    const double unit = std::pow(10, normal(random) * (dtype == DType::kFloat64 ? 80 : 4));
    const double center = round % 5 == 0 ? 1e4 : 0;
    Elements elements(dtype, count);
    for (int64_t i = 0; i < count; ++i) {
      constexpr double kSpecial[] = {0, NAN, INFINITY, -INFINITY};
      const uint64_t draw = random() % 100;
      elements.Set(i,
                   draw < 4 && round % 7 < 3 ? kSpecial[draw] : (center + normal(random)) * unit);
    }
    std::vector<int64_t> cuts = {0, count};
    for (uint64_t i = random() % 8; i > 0; --i) cuts.push_back(random() % (count + 1));
    std::sort(cuts.begin(), cuts.end());

    Summary in_order;
    std::vector<Summary> parts;
    for (size_t i = 0; i + 1 < cuts.size(); ++i) {
      const Summary part = OfRange(elements.view(), cuts[i], cuts[i + 1]);
      in_order = Concatenate(in_order, part);
      parts.push_back(Shift(part, cuts[i]));
    }
    while (parts.size() > 1) {
      std::shuffle(parts.begin(), parts.end(), random);
      parts.front() = Merge(parts.front(), parts.back());
      parts.pop_back();
    }
    CAPTURE(round);
    const Summary whole = Expected({elements.view()});
    RequireAgreement(in_order, whole);
    RequireAgreement(parts.front(), whole);
  }
}

TEST_CASE("the thread count does not change a bit") {
  constexpr int64_t kCount = 9'000'000;
  std::vector<float> values(kCount);
  std::minstd_rand random;
  for (float& value : values) value = static_cast<float>(random()) * 1e-9F - 1;
  const std::vector<Reading> readings = {
      {TensorView::Contiguous(values.data(), DType::kFloat32, kCount)},
      {TensorView::Contiguous(values.data(), DType::kFloat32, 0)},
      {TensorView::Contiguous(values.data(), DType::kBFloat16, kCount)}};
  const std::vector<Summary> alone = cpu::Summarize(readings, 1);
  for (const int threads : {2, 3, 16}) REQUIRE((cpu::Summarize(readings, threads) == alone));
}

TEST_CASE("the fingerprint sees a flipped bit, a swap and a change of sign") {
  std::mt19937_64 random(3);
  for (const DType dtype : kAllDTypes) {
    const auto fingerprint = [&](const std::vector<uint64_t>& bits) {
      Elements elements(dtype, static_cast<int64_t>(bits.size()));
      for (size_t i = 0; i < bits.size(); ++i) elements.SetBits(static_cast<int64_t>(i), bits[i]);
      return cpu::Summarize(Reading{elements.view()}).fingerprint;
    };
    std::vector<uint64_t> bits(128);
    for (size_t i = 0; i < bits.size(); ++i) bits[i] = random() << 8 | i;
    const uint32_t original = fingerprint(bits);
    const int width = 8 * SizeOf(dtype);
    for (int bit = 0; bit < width; ++bit) {
      std::vector<uint64_t> flipped = bits;
      flipped[bit] ^= uint64_t{1} << bit;
      std::vector<uint64_t> swapped = bits;
      std::swap(swapped[0], swapped[bit + 1]);
      REQUIRE(fingerprint(flipped) != original);
      REQUIRE(fingerprint(swapped) != original);
    }
    for (uint64_t& element : bits) element ^= uint64_t{1} << (width - 1);
    REQUIRE(fingerprint(bits) != original);
  }
}

}  // namespace
}  // namespace gradwatch::testing

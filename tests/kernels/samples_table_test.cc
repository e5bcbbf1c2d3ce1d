// The sizes of a batch's samples, on every device, against sums in long double.
#include <array>
#include <cmath>
#include <random>

#include "tests/catch.h"
#include "tests/kernels/device.h"
#include "tests/kernels/oracle.h"

namespace gradwatch::testing {
namespace {

struct Shape {
  int64_t samples;
  int64_t positions;
  int64_t features;
  int64_t features_read = features;
  bool is_image = false;      // Its features come before its positions,
  bool other_layout = false;  // unless they lie the other way round in memory.
};

void RequireRightSizes(const Shape& shape, DType dtype, double scale = 1) {
  const int64_t length = shape.positions * shape.features;
  const bool features_first = shape.is_image != shape.other_layout;
  const int64_t position_stride = features_first ? 1 : shape.features;
  const int64_t feature_stride = features_first ? shape.positions : 1;
  Elements elements(dtype, shape.samples * length, 1);
  std::mt19937 random(length);
  std::normal_distribution<double> normal(0.3, 1);
  std::vector<SampleSize> expected;
  for (int64_t sample = 0; sample < shape.samples; ++sample) {
    std::array<long double, 64> sums = {};
    long double squares = 0;
    uint32_t nonzero = 0;
    for (int64_t position = 0; position < shape.positions - sample % 2; ++position) {
      for (int64_t feature = 0; feature < shape.features; ++feature) {
        const uint64_t bits = Encode(dtype, normal(random));
        elements.SetBits(sample * length + position * position_stride + feature * feature_stride,
                         bits);
        const long double value = feature < shape.features_read ? Decode(dtype, bits) / scale : 0;
        sums[feature % sums.size()] += value;
        squares += value * value;
        nonzero += value != 0 ? 1 : 0;
      }
    }
    long double together = 0;
    for (const long double sum : sums) together += sum * sum;
    expected.push_back({float(std::sqrt(squares)), float(std::sqrt(together)), nonzero});
  }
  std::array sizes = {shape.samples, shape.positions, shape.features};
  std::array strides = {length, position_stride, feature_stride};
  if (shape.is_image) {
    std::swap(sizes[1], sizes[2]);
    std::swap(strides[1], strides[2]);
  }
  const Reading reading{*TensorView::Strided(elements.view().data, dtype, sizes, strides),
                        {.host = scale}};
  const Samples samples =
      Samples::Of(reading.view.count, shape.samples, shape.features, shape.is_image);
  for (const Device& device : Devices()) {
    CAPTURE(device.name, dtype, shape.samples, shape.positions, shape.features);
    const std::vector<Row> rows = device.measure_samples(reading, samples);
    RequireAgreement(rows.front().summary, Expected(reading));
    for (uint32_t sample = 0; sample < shape.samples; ++sample) {
      const SampleSize got = SampleIn(&rows[1], sample);
      REQUIRE(got.nonzero == expected[sample].nonzero);
      REQUIRE(std::fabs(got.apart - expected[sample].apart) <= 1e-4 * expected[sample].apart);
      REQUIRE(std::fabs(got.together - expected[sample].together) <=
              1e-4 * (expected[sample].together + expected[sample].apart));
    }
    for (const Row& row : rows) REQUIRE(row.role == Role{});
  }
}

TEST_CASE("samples of every type, with a loss scale and padding") {
  for (const DType dtype : kAllDTypes) RequireRightSizes({3, 5, 70}, dtype, 1024);
}

TEST_CASE("samples of every shape and layout") {
  for (const Shape& shape : {Shape{1, 1, 1}, {25, 1, 3}, {2, 37, 64}, {2, 3, 300}}) {
    for (const int layout : {0, 1, 2, 3}) {
      Shape laid_out = shape;
      laid_out.is_image = layout % 2 == 1;
      laid_out.other_layout = layout >= 2;
      RequireRightSizes(laid_out, DType::kFloat32);
    }
  }
}

TEST_CASE("of a long sample, only the first features are read") {
  RequireRightSizes({2, 512, 200, 128}, DType::kBFloat16);
  RequireRightSizes({1, 2048, 70, 64}, DType::kBFloat16);
}

TEST_CASE("a tensor that is not whole samples has none") {
  REQUIRE(Samples::Of(4096 * 3, 4096, 3, false).count == 4096);
  REQUIRE(Samples::Of(4097 * 3, 4097, 3, false).count == 0);
  REQUIRE(Samples::Of(100, 3, 10, false).count == 0);
  REQUIRE(Samples::Of(0, 3, 0, false).count == 0);
}

}  // namespace
}  // namespace gradwatch::testing

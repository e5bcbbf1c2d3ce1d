// The table of kernel tests for updates. It runs on the same devices as table_test.cc.
#include <algorithm>
#include <cmath>
#include <cstring>
#include <deque>
#include <random>

#include "kernels/format.h"
#include "tests/catch.h"
#include "tests/kernels/device.h"
#include "tests/kernels/oracle.h"

namespace gradwatch::testing {
namespace {

using Part = UpdateReading::Part;

UpdateSums ExpectedSums(const UpdateReading& reading) {
  const auto at = [&](Part part, int64_t index) {
    const int size = SizeOf(reading.dtypes[part]);
    uint64_t bits = 0;
    std::memcpy(&bits, static_cast<const char*>(reading.data[part]) + index * size, size);
    return static_cast<double>(Decode(reading.dtypes[part], bits));
  };
  const double first_bias = 1 - std::pow(reading.beta1, reading.steps.Read());
  const double second_bias = 1 - std::pow(reading.beta2, reading.steps.Read());
  UpdateSums sums{.count = reading.count};
  for (int64_t i = 0; i < reading.count; ++i) {
    sums.weight += std::pow(at(Part::kWeight, i), 2);
    const double root = std::sqrt(at(Part::kVariance, i) / second_bias) + reading.epsilon;
    if (root == 0) continue;  // It never had a gradient.
    const double update = at(Part::kMomentum, i) / first_bias / root;
    sums.update += std::pow(update, 2);
    sums.change += std::pow(update * reading.rate.Read(), 2);
    sums.surprise += std::pow(at(Part::kGradient, i) / root, 2);
  }
  return sums;
}

// Weights that are measured together, as one optimizer's are.
class Weights {
 public:
  // Its gradients are about `size`. The momentum and the variance have the type `state`.
  UpdateReading& Add(DType dtype, DType state, int64_t count, double size = 1, int64_t offset = 0) {
    UpdateReading reading{.dtypes = {dtype, dtype, state, state},
                          .count = count,
                          .beta1 = 0.9,
                          .beta2 = 0.999,
                          .epsilon = 1e-8,
                          .rate = {.host = 3e-4},
                          .steps = {.host = 20}};
    for (int part = 0; part < UpdateReading::kParts; ++part) {
      Elements& elements = memory_.emplace_back(reading.dtypes[part], count, offset);
      for (int64_t i = 0; i < count; ++i) {
        const double value = normal_(random_) * (part == Part::kWeight ? 1 : size);
        elements.Set(i, part == Part::kVariance ? value * value + size * size / 4 : value);
      }
      reading.data[part] = elements.view().data;
    }
    return readings.emplace_back(reading);
  }

  Elements& Last(Part part) { return memory_[memory_.size() - UpdateReading::kParts + part]; }

  void RequireAgreementEverywhere() const {
    std::vector<UpdateSums> expected(readings.size());
    std::transform(readings.begin(), readings.end(), expected.begin(), ExpectedSums);
    for (const Device& device : Devices()) {
      const std::vector<Row> rows = device.measure_updates(readings);
      REQUIRE(rows.size() == readings.size());
      for (size_t i = 0; i < rows.size(); ++i) {
        CAPTURE(device.name, i, readings[i].dtypes[0], readings[i].count);
        const UpdateSums got = UpdateIn(rows[i]);
        REQUIRE(got.count == expected[i].count);
        REQUIRE(rows[i].role == Role{});
        for (const auto sum : {&UpdateSums::update, &UpdateSums::change, &UpdateSums::surprise,
                               &UpdateSums::weight}) {
          const double right = expected[i].*sum;
          CAPTURE(got.*sum, right);
          REQUIRE((std::isfinite(right) ? std::fabs(got.*sum - right) <= 1e-5 * right
                                        : !std::isfinite(got.*sum)));
        }
      }
    }
  }

  std::vector<UpdateReading> readings;

 private:
  std::deque<Elements> memory_;
  std::mt19937_64 random_{1};
  std::normal_distribution<double> normal_;
};

constexpr DType kFloat = DType::kFloat32;

TEST_CASE("updates of every type and length, more than one launch carries") {
  Weights weights;
  for (const DType dtype : kAllDTypes) {
    for (const int64_t count : {0, 1, 7, 255, 256, 257, 1025}) {
      weights.Add(dtype, dtype, count, 1, count % 4);
    }
    weights.Add(dtype, kFloat, 601);
    weights.Add(kFloat, dtype, 601);
  }
  weights.RequireAgreementEverywhere();
}

TEST_CASE("updates that take several blocks, between small ones") {
  Weights weights;
  for (const int64_t count : {5, 65'536, 0, 270'001, 3}) {
    weights.Add(DType::kBFloat16, kFloat, count);
  }
  weights.RequireAgreementEverywhere();
}

TEST_CASE("updates with gradients of any size, at any step") {
  Weights weights;
  for (const double size : {1e-15, 1e-8, 1e-3, 1e12}) {
    for (const double steps : {1.0, 2.0, 1e3, 1e9}) {
      weights.Add(kFloat, kFloat, 300, size).steps.host = steps;
    }
  }
  UpdateReading& uncorrected = weights.Add(kFloat, kFloat, 300);
  uncorrected.beta1 = uncorrected.beta2 = 0;
  weights.Add(kFloat, kFloat, 300).rate.host = 0;
  weights.Add(kFloat, kFloat, 300).epsilon = 0;
  for (const Part part : {Part::kGradient, Part::kMomentum, Part::kVariance}) {
    weights.Last(part).Set(17, 0);
  }
  weights.RequireAgreementEverywhere();
}

TEST_CASE("an update's rate and step may lie on the device") {
  const float rate = 0.02F;
  const float steps = 3;
  Weights weights;
  UpdateReading& reading = weights.Add(kFloat, kFloat, 100);
  reading.rate = {.device = &rate};
  reading.steps = {.device = &steps};
  weights.RequireAgreementEverywhere();
}

TEST_CASE("a value that is not finite spoils only the sums of an update that it enters") {
  Weights weights;
  for (const DType dtype : kAllDTypes) {
    for (const Part part : {Part::kWeight, Part::kGradient, Part::kMomentum, Part::kVariance}) {
      for (const double bad : {NAN, INFINITY}) {
        weights.Add(dtype, dtype, 260);
        weights.Last(part).Set(std::isnan(bad) ? 3 : 259, bad);
      }
    }
    weights.Add(dtype, dtype, 260);
  }
  weights.RequireAgreementEverywhere();
}

}  // namespace
}  // namespace gradwatch::testing

// How large each sample of a batch is in one tensor, measured along with that tensor's Summary.
#pragma once

#include <cmath>
#include <cstdint>
#include <cstring>

#include "kernels/task.h"

namespace gradwatch {

// A tensor as samples, each of which has the same features at a number of positions.
struct Samples {
  static constexpr uint32_t kMost = 4096;
  // Features are added up in this many bins, by their number's remainder.
  static constexpr int kBins = 64;
  // Of a longer sample, only the first features are read, and one for each bin at least.
  static constexpr int64_t kElements = 1 << 16;

  uint32_t count = 0;
  int64_t length = 0;
  int64_t positions = 0;
  int64_t features = 0;  // That are read.
  int64_t position_step = 0;
  int64_t feature_step = 0;

  // None, if the numbers do not fit. An image's features, its channels, come before its positions.
  static Samples Of(int64_t elements, int64_t count, int64_t features, bool is_image) {
    if (elements == 0 || count == 0 || count > kMost || features == 0 ||
        elements % (count * features) != 0) {
      return {};
    }
    const int64_t positions = elements / count / features;
    return {.count = static_cast<uint32_t>(count),
            .length = elements / count,
            .positions = positions,
            .features = Lesser(features, Greater<int64_t>(kElements / positions, kBins)),
            .position_step = is_image ? 1 : features,
            .feature_step = is_image ? positions : 1};
  }

  GW_HOST_DEVICE int64_t IndexOf(int64_t sample, int64_t position, int64_t feature) const {
    return sample * length + position * position_step + feature * feature_step;
  }
};

// Two norms of a sample, unscaled. A weight's gradient is a sum over positions, so a sample whose
// positions all pull the same way, as repeated text does, weighs far more than its norm shows.
struct SampleSize {
  float apart;       // Of its elements.
  float together;    // Of its bins' sums.
  uint32_t nonzero;  // Padding has no gradient.

  GW_HOST_DEVICE static SampleSize Of(float squares, float squared_sums, uint32_t nonzero,
                                      double divisor) {
    return {static_cast<float>(sqrtf(squares) / divisor),
            static_cast<float>(sqrtf(squared_sums) / divisor), nonzero};
  }
};

// The sizes travel in the rows that follow their tensor's, in place of summaries. The roles of
// those rows are zero, so the ballot passes over them.
// NOLINTNEXTLINE(bugprone-sizeof-expression): a remainder goes unused.
inline constexpr uint32_t kSamplesPerRow = sizeof(Summary) / sizeof(SampleSize);

constexpr uint32_t RowsOfSamples(uint32_t count) {
  return (count + kSamplesPerRow - 1) / kSamplesPerRow;
}

GW_HOST_DEVICE void WriteSample(const SampleSize& size, uint32_t sample, Row* rows) {
  Row& row = rows[sample / kSamplesPerRow];
  memcpy(reinterpret_cast<char*>(&row) + sample % kSamplesPerRow * sizeof(size), &size,
         sizeof(size));
  if (sample % kSamplesPerRow == 0) row.role = {};
}

inline SampleSize SampleIn(const Row* rows, uint32_t sample) {
  SampleSize size{};
  const auto* const row = reinterpret_cast<const char*>(rows + sample / kSamplesPerRow);
  memcpy(&size, row + sample % kSamplesPerRow * sizeof(size), sizeof(size));
  return size;
}

}  // namespace gradwatch

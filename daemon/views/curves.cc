#include "daemon/views/curves.h"

#include <algorithm>
#include <utility>

#include "daemon/views/page_values.h"

namespace gradwatch::daemon {
namespace {

constexpr std::pair<const char*, std::optional<double> StepRow::*> kFields[] = {
    {"loss", &StepRow::loss},
    {"norm", &StepRow::grad_norm},
    {"rate", &StepRow::learning_rate},
    {"scale", &StepRow::loss_scale}};

}  // namespace

void Curves::Range::Add(const Range& other) {
  *this = {std::min(low, other.low), std::max(high, other.high), sum + other.sum,
           count + other.count};
}

void Curves::Add(const StepRow& step) {
  if (seen_++ % width_ == 0) {
    if (buckets_.size() == kMaxBuckets) Halve();
    buckets_.push_back({step.sequence, step.step});
  }
  Bucket& bucket = buckets_.back();
  bucket.overflow |= step.overflow();
  for (size_t i = 0; i < std::size(kFields); ++i) {
    const std::optional<double>& value = step.*kFields[i].second;
    if (value && std::isfinite(*value)) bucket.ranges[i].Add({*value, *value, *value, 1});
  }
}

void Curves::Halve() {
  for (size_t i = 0; i < kMaxBuckets / 2; ++i) {
    const Bucket& second = buckets_[2 * i + 1];
    buckets_[i] = buckets_[2 * i];
    buckets_[i].overflow |= second.overflow;
    for (size_t field = 0; field < second.ranges.size(); ++field)
      buckets_[i].ranges[field].Add(second.ranges[field]);
  }
  buckets_.resize(kMaxBuckets / 2);
  width_ *= 2;
}

PageJson Curves::ToJson() const {
  PageJson points = PageJson::array();
  for (const Bucket& bucket : buckets_) {
    PageJson point = {{"at", bucket.sequence}, {"step", bucket.step}};
    if (bucket.overflow) point["overflow"] = true;
    for (size_t i = 0; i < std::size(kFields); ++i) {
      const auto& [low, high, sum, count] = bucket.ranges[i];
      if (count == 0) continue;
      point[kFields[i].first] =
          low == high ? Rounded(low) : PageJson{Rounded(low), Rounded(sum / count), Rounded(high)};
    }
    points.push_back(std::move(point));
  }
  return points;
}

}  // namespace gradwatch::daemon

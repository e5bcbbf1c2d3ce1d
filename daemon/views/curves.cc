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

PageJson Curves::Range::ToJson() const {
  return low == high ? Rounded(low) : PageJson{Rounded(low), Rounded(sum / count), Rounded(high)};
}

void Curves::Add(const StepRow& step, const std::map<std::string, double>& scalars) {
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
  for (const auto& [name, value] : scalars) {
    if (!std::isfinite(value)) continue;
    if (charted_.size() < kMaxCharted) charted_.insert(name);
    leaves_out_ |= !charted_.contains(name);
    if (charted_.contains(name)) bucket.scalars[name].Add({value, value, value, 1});
  }
}

void Curves::Halve() {
  for (size_t i = 0; i < kMaxBuckets / 2; ++i) {
    const Bucket& second = buckets_[2 * i + 1];
    buckets_[i] = buckets_[2 * i];
    buckets_[i].overflow |= second.overflow;
    for (size_t field = 0; field < second.ranges.size(); ++field)
      buckets_[i].ranges[field].Add(second.ranges[field]);
    for (const auto& [name, range] : second.scalars) buckets_[i].scalars[name].Add(range);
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
      if (bucket.ranges[i].count > 0) point[kFields[i].first] = bucket.ranges[i].ToJson();
    }
    for (const auto& [name, range] : bucket.scalars) point["=" + name] = range.ToJson();
    points.push_back(std::move(point));
  }
  return points;
}

}  // namespace gradwatch::daemon

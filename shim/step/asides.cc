#include "shim/step/asides.h"

#include <cmath>
#include <map>

#include "absl/strings/str_cat.h"
#include "base/log.h"
#include "base/mean.h"

namespace gradwatch::shim {

bool Asides::Take(const TensorInfo& tensor, Tag tag, const Observation& observation) {
  const Summary& summary = observation.summary;
  if (tag == Tag::kEvaluation) {
    evaluations_.push_back(observation);
  } else if (tensor.kind == Kind::kAudited) {
    (tag == Tag::kSecondRun ? second_runs_ : first_runs_).push_back(observation);
  } else if (tensor.kind == Kind::kScalar) {
    const double value = summary.nan > 0       ? NAN
                         : summary.pos_inf > 0 ? INFINITY
                         : summary.neg_inf > 0 ? -INFINITY
                                               : summary.mean;
    scalars_.push_back({observation.tensor, value, tag == Tag::kEarlier});
  } else if (tensor.kind == Kind::kBatch) {
    const uint32_t so_far = batch_ ? batch_->fingerprint : 0;
    batch_ = {so_far * fingerprint::kUpperHalf + summary.fingerprint, tensor.owner, tensor.copies};
  } else {
    return false;
  }
  return true;
}

void Asides::WriteTo(StepRecord& record, std::span<const TensorInfo> catalog,
                     const StepFacts& facts, const OriginFinder& origins) {
  scalars_.insert(scalars_.end(), facts.scalars.begin(), facts.scalars.end());
  WriteScalars(record, catalog);
  if (facts.audited) record.audit = auditor_.Compare(catalog, first_runs_, second_runs_);
  if (!evaluations_.empty()) record.evaluation = origins.InEvaluations(catalog, evaluations_);
  record.batch = std::exchange(batch_, {});
  scalars_.clear();
  for (auto* each : {&first_runs_, &second_runs_, &evaluations_}) each->clear();
}

void Asides::WriteScalars(StepRecord& record, std::span<const TensorInfo> catalog) {
  // A bad step has an incident of its own, or is a loss scaler's routine.
  const bool overflows = record.vote && record.vote->nonfinite();
  const bool is_explained = std::exchange(overflowed_, overflows) || overflows;
  std::map<std::pair<bool, uint32_t>, Mean> means;
  for (const auto& [tensor, value, earlier] : scalars_) {
    if (tensor >= catalog.size()) continue;
    // What comes after the job's last step belongs to that step.
    means[{record.sequence > 0 && (earlier || !record.vote), tensor}].Add(value);
    if (std::isnan(value) && !is_explained && told_of_nan_.insert(tensor).second) {
      Log(absl::StrCat("the scalar \"", Printable(catalog[tensor].name),
                       "\" is NaN. Such values are left out of means, and no rule sees them."));
    }
  }
  for (const auto& [key, mean] : means) {
    record.scalars.push_back({catalog[key.second].name, mean.value(), key.first});
  }
}

}  // namespace gradwatch::shim

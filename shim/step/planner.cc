#include "shim/step/planner.h"

#include <algorithm>

#include "absl/strings/str_cat.h"
#include "base/status.h"
#include "kernels/cpu/backend.h"
#include "kernels/histogram.h"

namespace gradwatch::shim {
namespace {

Role RoleOf(const TensorInfo& tensor, uint32_t rank) {
  const Role::Use use = InfoOf(tensor.kind).in_vote;
  Role role{.weight = use == Role::kGradient ? 1.0 / tensor.copies : rank + 1,
            .use = use,
            .data_parallel = tensor.data_parallel};
  if (Is(tensor.kind, kCompared) && !tensor.may_differ) {
    role.check_weight = rank == tensor.owner ? 1 - tensor.copies : 1;
  }
  return role;
}

}  // namespace

Planner::Planner(Backend& backend, const Schedule& schedule, uint32_t rank, int threads)
    : backend_(backend), schedule_(schedule), host_(cpu::MakeBackend(threads)), rank_(rank) {}

absl::StatusOr<uint32_t> Planner::Register(const TensorInfo& tensor) {
  if (tensor.copies == 0) return absl::InvalidArgumentError("a tensor has at least one copy");
  const bool is_gradient = tensor.kind == Kind::kGrad;
  if (is_gradient ? gradients_ == kMaxGradients
                  : tensors_.size() - gradients_ == kMaxTensors - kMaxGradients) {
    shed_ = "the model has more tensors than one rank can report, so some are left out";
    return kShed;
  }
  gradients_ += is_gradient ? 1 : 0;
  read_if_bad_ += Is(tensor.kind, kInBadStep) ? 1 : 0;
  const bool of_model = Is(tensor.kind, kOfModule) && ModuleOf(tensor.name) == kModelInput;
  tensors_.push_back({tensor.kind, of_model, RoleOf(tensor, rank_), tensor.frozen});
  return tensors_.size() - 1;
}

void Planner::TakeBackVote() {
  if (!lost_before_vote_) return;
  plan_.rows.resize(plan_.transient_rows);
  plan_.lost_observations = *std::exchange(lost_before_vote_, {});
}

absl::Status Planner::AddTransient(std::span<const Item> items, bool capturing, Stream stream) {
  TakeBackVote();
  destination_ = capturing ? Destination{&replayed_, &lost_in_graphs_, kMaxReplayRows, true}
                           : StepRows(kMaxTransientRows - replayed_.size());
  const size_t before = rows();
  GW_RETURN_IF_ERROR(Add(items, capturing, stream));
  if (IsAside(items.front().tensor, items.front().tag)) rows_aside_ += rows() - before;
  if (!capturing && items.size() == 1 && tasks_.size() == 1) AddSamples(items.front().samples);
  return absl::OkStatus();
}

// The samples' sizes leave half of the transient rows to the passes.
void Planner::AddSamples(const Samples& samples) {
  const uint32_t more = RowsOfSamples(samples.count);
  if (more == 0 || rows() + more > kMaxTransientRows / 2) return;
  samples_ = samples;
  rows_aside_ += more;
  plan_.rows.back().samples = samples.count;
  plan_.rows.resize(rows() + more, {.tensor = plan_.rows.back().tensor, .has_sizes = true});
}

absl::Status Planner::AddVoted(std::span<const Item> items, bool capturing, Stream stream) {
  TakeBackVote();
  // A captured step has a frame apart, without the rows that were observed before the capture.
  if (capturing) {
    plan_ = {.captured = true};
    rows_aside_ = 0;
  }
  if (!replayed_.empty()) {
    GW_RETURN_IF_ERROR(backend_.TakeReplayed(replayed_.size(), rows(), stream));
    plan_.rows.insert(plan_.rows.end(), replayed_.begin(), replayed_.end());
  }
  lost_before_vote_ = plan_.lost_observations;
  plan_.lost_observations += lost_in_graphs_;
  plan_.transient_rows = rows();
  destination_ = StepRows(kMaxRows);
  GW_RETURN_IF_ERROR(Add(items, capturing, stream));
  plan_.unconditional_rows = rows();
  // Histograms leave room for a bad step's parameters.
  destination_.limit -= std::min(read_if_bad_, destination_.limit);
  return absl::OkStatus();
}

absl::Status Planner::AddConditional(std::span<const Item> items, Stream stream) {
  plan_.unconditional_rows = rows();
  destination_ = StepRows(kMaxRows);
  return Add(items, plan_.captured, stream);
}

absl::Status Planner::Add(std::span<const Item> items, bool capturing, Stream stream) {
  tasks_.clear();
  host_tasks_.clear();
  samples_ = {};
  histogram_items_.clear();
  for (const Item& item : items) {
    if (item.tensor == kShed) continue;
    if (item.tensor >= tensors_.size()) {
      return absl::InvalidArgumentError(absl::StrCat("no tensor has the id ", item.tensor));
    }
    if (item.offloaded && capturing && KindOf(item.tensor) == Kind::kGrad) {
      return absl::FailedPreconditionError("a CUDA graph cannot read gradients in host memory");
    }
  }
  const Destination& to = destination_;
  for (const Item& item : items) {
    if (item.tensor == kShed) {
      ++*to.lost;
      continue;
    }
    Registered& tensor = tensors_[item.tensor];
    const bool sent = schedule_.Sends(tensor.kind, tensor.of_model);
    if (!sent && PassOf(tensor.kind) != Pass::kAtVote) continue;
    // The vote needs gradients also where they are filtered out, or not due.
    const bool quiet = item.quiet || (!sent && tensor.role.use == Role::kGradient);
    if (to.entries->size() >= to.limit || (item.offloaded && capturing)) {
      out_of_rows_ |= to.entries->size() >= to.limit;
      ++*to.lost;
      continue;
    }
    if (!item.offloaded) GW_RETURN_IF_ERROR(MeasureOnHost(stream));
    const bool aside = IsAside(item.tensor, item.tag);
    if (!to.replayed && !aside) tensor.last_step = schedule_.step();
    Task task{item.reading, aside ? Role{} : tensor.role, to.next_row(),
              to.replayed && Is(tensor.kind, kLastStands)};
    task.reading.any_order = true;
    (item.offloaded ? host_tasks_ : tasks_).push_back(task);
    to.entries->push_back({.tensor = item.tensor,
                           .dtype = item.reading.view.dtype,
                           .scaled = item.reading.scale != Scale{},
                           .quiet = quiet,
                           .replayed = to.replayed,
                           .leading = item.leading,
                           .after_code = item.after_code,
                           .tag = item.tag});
    if (schedule_.histograms() && !quiet && !aside) histogram_items_.push_back(item);
  }
  return MeasureOnHost(stream);
}

absl::Status Planner::MeasureOnHost(Stream stream) {
  if (host_tasks_.empty()) return absl::OkStatus();
  const uint32_t first = host_tasks_.front().row;
  for (Task& task : host_tasks_) task.row -= first;
  GW_RETURN_IF_ERROR(host_->Observe(host_tasks_, 0, nullptr));
  return CopyFromHost(std::exchange(host_tasks_, {}).size(), first, stream);
}

absl::Status Planner::CopyFromHost(size_t count, uint32_t first, Stream stream) {
  std::vector<Row> measured(count);
  GW_RETURN_IF_ERROR(host_->Read(measured, 0, nullptr));
  return backend_.Write(measured, first, stream);
}

absl::Status Planner::AddUpdates(std::span<const UpdateItem> items, Stream stream) {
  TakeBackVote();
  for (const bool offloaded : {false, true}) {
    const uint32_t first = rows();
    std::vector<UpdateReading> readings;
    for (const UpdateItem& item : items) {
      if (item.offloaded != offloaded) continue;
      if (item.tensor >= tensors_.size() || rows() >= kMaxTransientRows / 2) {
        ++plan_.lost_observations;
        continue;
      }
      tensors_[item.tensor].last_step = schedule_.step();
      plan_.rows.push_back({.tensor = item.tensor});
      readings.push_back(item.reading);
    }
    if (readings.empty()) continue;
    if (offloaded) {
      GW_RETURN_IF_ERROR(host_->MeasureUpdates(readings, 0, nullptr));
      GW_RETURN_IF_ERROR(CopyFromHost(readings.size(), first, stream));
    } else {
      GW_RETURN_IF_ERROR(backend_.MeasureUpdates(readings, first, stream));
    }
  }
  return absl::OkStatus();
}

absl::Status Planner::AddHistograms(Stream stream) {
  const Destination& to = destination_;
  for (const Item& item : histogram_items_) {
    if (to.entries->size() + kHistogramRows > to.limit) {
      ++*to.lost;
      continue;
    }
    if (item.offloaded) {
      GW_RETURN_IF_ERROR(host_->CountExponents(item.reading, 0, nullptr));
      GW_RETURN_IF_ERROR(CopyFromHost(kHistogramRows, to.next_row(), stream));
    } else {
      GW_RETURN_IF_ERROR(backend_.CountExponents(item.reading, to.next_row(), stream));
    }
    to.entries->resize(to.entries->size() + kHistogramRows,
                       {.tensor = item.tensor, .histogram = true, .replayed = to.replayed});
  }
  return absl::OkStatus();
}

void Planner::Discard(Pass pass, size_t first, size_t end) {
  for (size_t row = first; row < std::min(end, rows()); ++row) {
    Plan::Entry& entry = plan_.rows[row];
    entry.discarded |= PassOf(KindOf(entry.tensor)) == pass && entry.tag != Tag::kEvaluation;
  }
  out_of_rows_ = false;  // Abandoned passes took them, so the next step will have room.
}

void Planner::Expect(std::span<const uint32_t> tensors) {
  if (expected_.size() + tensors.size() > kMaxRows) return;
  expected_.insert(expected_.end(), tensors.begin(), tensors.end());
}

absl::StatusOr<std::vector<std::pair<uint32_t, Summary>>> Planner::ReadGradients(Stream stream) {
  const size_t first = plan_.transient_rows;
  std::vector<Row> voted(plan_.unconditional_rows - first);
  if (!voted.empty()) GW_RETURN_IF_ERROR(backend_.Read(voted, first, stream));
  std::vector<std::pair<uint32_t, Summary>> gradients;
  for (size_t i = 0; i < voted.size(); ++i) {
    const uint32_t tensor = plan_.rows[first + i].tensor;
    if (KindOf(tensor) == Kind::kGrad) gradients.emplace_back(tensor, voted[i].summary);
  }
  return gradients;
}

Plan Planner::Take() {
  const uint64_t step = schedule_.step();
  for (const uint32_t tensor : expected_) {
    if (tensor < tensors_.size() && std::exchange(tensors_[tensor].last_step, step) != step) {
      plan_.absent.push_back(tensor);
    }
  }
  expected_.clear();
  lost_before_vote_.reset();
  rows_aside_ = 0;
  if (std::exchange(out_of_rows_, false)) {
    shed_ = "a step has more observations than one rank can report, so some are left out";
  }
  Plan plan = std::exchange(plan_, {});
  plan_.rows.reserve(plan.rows.size());
  return plan;
}

}  // namespace gradwatch::shim

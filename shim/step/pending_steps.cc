#include "shim/step/pending_steps.h"

#include <algorithm>
#include <iterator>
#include <utility>

namespace gradwatch::shim {
namespace {

// The most plans whose frames have not come. A device is never this far behind unless it has
// stopped.
constexpr size_t kMaxPlans = 4096;

// Bounds the time between two looks at the link.
constexpr int kFramesPerRound = 1024;

}  // namespace

void PendingSteps::AddTensor(TensorInfo tensor) {
  const std::lock_guard lock(mutex_);
  new_tensors_.push_back(std::move(tensor));
}

void PendingSteps::AddPlan(uint64_t ticket, Plan plan) {
  const std::lock_guard lock(mutex_);
  if (new_plans_.size() < kMaxPlans) new_plans_.emplace(ticket, std::move(plan));
}

void PendingSteps::SetPaused(bool paused) {
  const std::lock_guard lock(mutex_);
  said_.paused = paused;
}

void PendingSteps::SetAbandoned(uint32_t passes, std::string origin) {
  const std::lock_guard lock(mutex_);
  said_.abandoned = passes;
  said_.abandoned_origin = std::move(origin);
}

void PendingSteps::NoteUnwatched(std::string_view reason) {
  const std::lock_guard lock(mutex_);
  if (said_.unwatched.empty()) said_.unwatched = reason;
}

void PendingSteps::NoteUnseen(std::string signal) {
  const std::lock_guard lock(mutex_);
  if (said_.unseen.size() < kMaxUnseen && std::ranges::count(said_.unseen, signal) == 0) {
    said_.unseen.push_back(std::move(signal));
  }
}

std::vector<PendingSteps::Counted> PendingSteps::TakeVotes() {
  const std::lock_guard lock(mutex_);
  std::vector<Counted> votes(votes_.begin(), votes_.end());
  votes_.clear();
  return votes;
}

StepCount PendingSteps::AwaitFrames() {
  std::unique_lock lock(mutex_);
  const uint64_t enough = drains_ + 2;  // The next drain may have looked before this call.
  const auto done = [&] { return drains_ >= enough; };
  return drained_.wait_for(lock, std::chrono::seconds(1), done) ? collected_ : StepCount{};
}

void PendingSteps::Count(const StepRecord& record) {
  if (!record.vote) return;
  if (record.vote->nonfinite()) bad_step_ = true;
  const std::lock_guard lock(mutex_);
  collected_ = {record.sequence + 1, record.step};
  if (votes_.size() == kMaxVotes) votes_.pop_front();
  if (keeps_votes_) votes_.push_back({record.step, record.relative, *record.vote});
}

Sender::Progress PendingSteps::Collect(Courier& courier) {
  TakeMail();
  CollectFrames(courier);
  Heartbeat heartbeat = [this] {
    const std::lock_guard lock(mutex_);
    return said_;
  }();
  Mark::Unpack(backend_.progress(), heartbeat);
  heartbeat.sequence = recorder_.next_sequence();
  heartbeat.evaluations = evaluations_.load(std::memory_order_relaxed);
  const auto is_awaited = [](const auto& entry) { return !entry.second.captured; };
  return {catalog_, heartbeat, std::any_of(plans_.begin(), plans_.end(), is_awaited)};
}

void PendingSteps::TakeMail() {
  std::vector<TensorInfo> tensors;
  std::map<uint64_t, Plan> plans;
  {
    const std::lock_guard lock(mutex_);
    tensors.swap(new_tensors_);
    plans.swap(new_plans_);
  }
  std::move(tensors.begin(), tensors.end(), std::back_inserter(catalog_));
  plans_.merge(plans);
  while (plans_.size() > kMaxPlans) plans_.erase(std::prev(plans_.end()));
}

void PendingSteps::CollectFrames(Courier& courier) {
  for (int i = 0; i < kFramesPerRound; ++i) {
    if (!backend_.Collect(frame_)) {
      const std::lock_guard lock(mutex_);
      ++drains_;
      return drained_.notify_all();
    }
    // Overtaken by a graph's frame, and already counted as lost.
    if (frame_.header.sequence < recorder_.next_sequence()) continue;
    const uint64_t ticket = frame_.header.ticket;
    if (!plans_.contains(ticket)) TakeMail();
    const auto plan = plans_.find(ticket);
    if (plan == plans_.end()) continue;  // Counted with the next frame, as a gap.

    if (!plan->second.first_sequence) plan->second.first_sequence = frame_.header.sequence;
    courier.CountLost(frame_.header.sequence - recorder_.next_sequence());
    const StepRecord record = recorder_.Record(catalog_, frame_, plan->second);
    Count(record);
    // A replayed ballot cannot say that its rank has saved.
    if (Sealer* const sealer = sealer_; sealer && (record.after_save || plan->second.captured)) {
      sealer->NoteVote(record.sequence, plan->second.voted_at.value_or(record.time));
    }
    courier.Push(record);

    for (auto old = plans_.begin(); old != plans_.end() && old->first <= ticket;) {
      old = old->second.captured ? std::next(old) : plans_.erase(old);
    }
  }
}

}  // namespace gradwatch::shim

#include "shim/send/mailbox.h"

#include <algorithm>
#include <utility>

namespace gradwatch::shim {
namespace {

constexpr size_t kMaxReadingBytes = size_t{4} << 20;  // Of the checkpoints that wait.
constexpr size_t kCheckpointsInBatch = 32;

void Append(std::vector<Rerun>& reruns, Rerun rerun) {
  if (reruns.size() == kMaxRemarks) reruns.erase(reruns.begin());
  reruns.push_back(std::move(rerun));
}

}  // namespace

void Mailbox::Post(Checkpoint checkpoint, size_t tensors) {
  const std::lock_guard lock(mutex_);
  const auto same = std::ranges::find_if(checkpoints_, [&](const Posted& each) {
    return !each.in_flight && each.checkpoint.IsSameSave(checkpoint);
  });
  if (same == checkpoints_.end()) {
    if (checkpoints_.size() == kMaxCheckpoints) checkpoints_.erase(checkpoints_.begin());
    checkpoints_.push_back({std::move(checkpoint), tensors});
  } else {
    same->checkpoint.Absorb(checkpoint);
    same->tensors = std::max(same->tensors, tensors);
    same->taken = false;
  }
  size_t bytes = 0;
  for (auto each = checkpoints_.rbegin(); each != checkpoints_.rend(); ++each) {
    bytes += each->checkpoint.reading.size();
    if (bytes > kMaxReadingBytes) each->checkpoint.reading = std::string();
  }
}

void Mailbox::Post(Rerun rerun) {
  const std::lock_guard lock(mutex_);
  Append(reruns_, std::move(rerun));
}

std::vector<News> Mailbox::TakeNews() {
  const std::lock_guard lock(mutex_);
  return std::exchange(news_, {});
}

bool Mailbox::AwaitJudgement(uint64_t sequence, std::chrono::milliseconds patience) {
  std::unique_lock lock(mutex_);
  const auto done = [&] {
    return judged_ >= sequence && !in_flight_ && !owes_keep_ && checkpoints_.empty() &&
           reruns_.empty();
  };
  owes_keep_ = true;
  asked_ = false;
  ++waiters_;
  changed_.wait_for(lock, patience, [&] { return done() || !reachable_; });
  --waiters_;
  return done();
}

std::optional<Keep> Mailbox::TakeKeep() {
  const std::lock_guard lock(mutex_);
  return std::exchange(keep_, {});
}

int64_t Mailbox::step_offset() const {
  const std::lock_guard lock(mutex_);
  return step_offset_;
}

bool Mailbox::WantsBatch() const {
  const std::lock_guard lock(mutex_);
  return waiters_ > 0 || in_flight_ || !checkpoints_.empty() || !reruns_.empty();
}

void Mailbox::Fill(Batch& batch, size_t tensors_sent) {
  const std::lock_guard lock(mutex_);
  batch.checkpoints.clear();
  for (Posted& each : checkpoints_) {
    if (batch.checkpoints.size() == kCheckpointsInBatch || each.tensors > tensors_sent) break;
    each.in_flight = true;
    batch.checkpoints.push_back(each.checkpoint);
  }
  if (batch.checkpoints.size() < checkpoints_.size()) batch.goodbye.reset();
  for (Rerun& each : std::exchange(reruns_, {})) Append(batch.reruns, std::move(each));
  batch.asks_what_to_keep = waiters_ > 0;
  asked_ = batch.asks_what_to_keep;
  in_flight_ = !batch.reruns.empty();
}

void Mailbox::Deliver(Ack ack, bool of_filled_batch) {
  const std::lock_guard lock(mutex_);
  if (of_filled_batch) {
    in_flight_ = false;
    owes_keep_ &= !asked_;
    std::erase_if(checkpoints_, [](const Posted& each) { return each.in_flight; });
  }
  if (ack.keep) keep_ = std::move(ack.keep);
  if (ack.step_offset != 0) step_offset_ = ack.step_offset;
  reachable_ = true;
  judged_ = ack.judged;
  for (News& news : ack.incidents) {
    if (const auto known = std::ranges::find(news_, news.id, &News::id); known != news_.end()) {
      *known = std::move(news);
      continue;
    }
    if (news_.size() == kMaxNews) news_.erase(news_.begin());
    news_.push_back(std::move(news));
  }
  changed_.notify_all();
}

void Mailbox::NoteUnreachable() {
  const std::lock_guard lock(mutex_);
  reachable_ = false;
  changed_.notify_all();
}

std::vector<Checkpoint> Mailbox::TakeUndelivered() {
  const std::lock_guard lock(mutex_);
  std::vector<Checkpoint> undelivered;
  for (Posted& each : checkpoints_) {
    if (!std::exchange(each.taken, true)) undelivered.push_back(each.checkpoint);
  }
  return undelivered;
}

bool Mailbox::reachable() const {
  const std::lock_guard lock(mutex_);
  return reachable_;
}

}  // namespace gradwatch::shim

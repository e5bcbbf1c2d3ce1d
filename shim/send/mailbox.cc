#include "shim/send/mailbox.h"

#include <algorithm>
#include <utility>

namespace gradwatch::shim {
namespace {

template <class Remark>
void Append(std::vector<Remark>& remarks, Remark remark) {
  if (remarks.size() == kMaxRemarks) remarks.erase(remarks.begin());
  remarks.push_back(std::move(remark));
}

}  // namespace

void Mailbox::Post(Checkpoint checkpoint) {
  const std::lock_guard lock(mutex_);
  Append(checkpoints_, std::move(checkpoint));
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
    return judged_ >= sequence && !in_flight_ && checkpoints_.empty() && reruns_.empty();
  };
  ++waiters_;
  changed_.wait_for(lock, patience, [&] { return done() || !reachable_; });
  --waiters_;
  return done();
}

bool Mailbox::WantsBatch() const {
  const std::lock_guard lock(mutex_);
  return waiters_ > 0 || in_flight_ || !checkpoints_.empty() || !reruns_.empty();
}

void Mailbox::Fill(Batch& batch) {
  const std::lock_guard lock(mutex_);
  for (Checkpoint& each : std::exchange(checkpoints_, {}))
    Append(batch.checkpoints, std::move(each));
  for (Rerun& each : std::exchange(reruns_, {})) Append(batch.reruns, std::move(each));
  in_flight_ = !batch.checkpoints.empty() || !batch.reruns.empty();
}

void Mailbox::Deliver(Ack ack, bool of_filled_batch) {
  const std::lock_guard lock(mutex_);
  in_flight_ &= !of_filled_batch;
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

}  // namespace gradwatch::shim

#include "daemon/ingest/scheduler.h"

#include <algorithm>
#include <utility>

#include "absl/cleanup/cleanup.h"

namespace gradwatch::daemon {

std::shared_ptr<Scheduler::Share> Scheduler::ShareOf(uint64_t attempt) {
  const std::lock_guard lock(mutex_);
  std::shared_ptr<Share>& share = shares_[attempt];
  if (!share) share = std::make_shared<Share>();
  return share;
}

std::optional<Seconds> Scheduler::Charge(Share& share, uint64_t bytes, Seconds now) {
  const std::lock_guard lock(mutex_);
  const Seconds start = std::max(share.paid_until, now - kBurst);
  if (start - now > kLongestDelay) return std::nullopt;
  share.paid_until = start + static_cast<double>(bytes) / static_cast<double>(bytes_per_second_);
  return std::max(start - now, 0.0);
}

void Scheduler::Run(Share& share, const std::function<void()>& work) {
  {
    std::unique_lock lock(mutex_);
    share.worked = std::max(share.worked, floor_);
    if (std::exchange(busy_, true)) {
      Waiter waiter{&share};
      waiters_.push_back(&waiter);
      waiter.woken.wait(lock, [&] { return waiter.chosen; });
    }
    floor_ = share.worked;
  }
  const absl::Cleanup hand_over = [&, start = Now()] { HandOver(share, Now() - start); };
  work();
}

void Scheduler::HandOver(Share& share, Seconds worked) {
  const std::lock_guard lock(mutex_);
  share.worked += worked;
  busy_ = !waiters_.empty();
  if (!busy_) return;
  const auto next = std::min_element(waiters_.begin(), waiters_.end(), [](auto* a, auto* b) {
    return a->share->worked < b->share->worked;
  });
  (*next)->chosen = true;
  (*next)->woken.notify_one();
  waiters_.erase(next);
}

void Scheduler::Prune(Seconds now) {
  const std::lock_guard lock(mutex_);
  std::erase_if(shares_, [&](const auto& entry) {
    return entry.second.use_count() == 1 && entry.second->paid_until < now - kBurst;
  });
}

}  // namespace gradwatch::daemon

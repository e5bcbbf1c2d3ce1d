#include "daemon/push/pusher.h"

#include <algorithm>
#include <utility>

#include "absl/strings/str_cat.h"
#include "base/log.h"

namespace gradwatch::daemon {

Pusher::Pusher(std::unique_ptr<HttpClient> client, std::string path, size_t capacity,
               Counters& counters)
    : client_(std::move(client)),
      path_(std::move(path)),
      capacity_(capacity),
      counters_(counters),
      thread_([this] { Run(); }) {}

Pusher::~Pusher() {
  {
    const std::lock_guard lock(mutex_);
    stopped_ = true;
  }
  changed_.notify_one();
  client_->Interrupt();
  thread_.join();
  if (!queue_.empty()) Log(absl::StrCat("ending with alerts not delivered to ", client_->name()));
}

void Pusher::Push(std::string body, std::function<void()> answered) {
  const std::lock_guard lock(mutex_);
  queue_.push_back({std::move(body), std::move(answered)});
  Trim();
  changed_.notify_one();
}

void Pusher::Trim() {
  if (queue_.size() <= capacity_) return;
  queue_.pop_front();
  if (capacity_ > 1) ++counters_.pushes_dropped;
}

void Pusher::Hurry() {
  const std::lock_guard lock(mutex_);
  hurried_ = true;
  changed_.notify_one();
}

bool Pusher::idle() const {
  const std::lock_guard lock(mutex_);
  return queue_.empty() && !in_flight_;
}

void Pusher::Run() {
  std::unique_lock lock(mutex_);
  for (Seconds retry = 0, asked = 0;;) {
    changed_.wait_for(lock, std::chrono::duration<double>(asked), [&] { return stopped_; });
    const bool was_hurried = hurried_;
    changed_.wait_for(lock, std::chrono::duration<double>(retry - asked),
                      [&] { return stopped_ || hurried_ != was_hurried; });
    changed_.wait(lock, [&] { return stopped_ || !queue_.empty(); });
    if (stopped_) return;
    Post post = std::move(queue_.front());
    queue_.pop_front();
    in_flight_ = true;

    lock.unlock();
    const absl::Status status = client_->PostJson(path_, post.body);
    const bool again = absl::IsUnavailable(status);
    asked = again ? std::min(client_->retry_after(), kLongestRetryAfter) : 0;
    is_failing_ = !status.ok();
    if (!again && post.answered) post.answered();
    ++(status.ok() ? counters_.pushes : counters_.push_failures);
    if (!status.ok()) {
      failures_.Log(absl::StrCat("cannot push to ", client_->name(), ": ", status.message(),
                                 again ? "; trying again" : "; that alert is dropped"));
      if (!again) ++counters_.pushes_dropped;
    }
    lock.lock();

    in_flight_ = false;
    if (again) queue_.push_front(std::move(post));
    Trim();
    retry = again ? std::clamp(2 * retry, kFirstRetry, hurried_ ? kFirstRetry : kLongestRetry) : 0;
  }
}

}  // namespace gradwatch::daemon

#pragma once

#include <atomic>
#include <condition_variable>
#include <deque>
#include <functional>
#include <memory>
#include <mutex>
#include <string>
#include <thread>

#include "base/clock.h"
#include "base/http_client.h"
#include "base/log.h"
#include "daemon/live/counters.h"

namespace gradwatch::daemon {

// Posts JSON to one URL, in order and on a thread of its own, and tries again until it is taken.
class Pusher {
 public:
  static constexpr Seconds kFirstRetry = 0.25;
  static constexpr Seconds kLongestRetry = 30;
  static constexpr Seconds kLongestRetryAfter = 600;  // The longest wait that a server may ask for.

  // Of the bodies that wait, the oldest gives way when there are more than `capacity`. With a
  // capacity of one, each body outdates the last, which is no loss.
  Pusher(std::unique_ptr<HttpClient> client, std::string path, size_t capacity, Counters& counters);
  ~Pusher();

  // The thread calls `answered` once the body has been taken, or rejected for good.
  void Push(std::string body, std::function<void()> answered = nullptr);

  // From now on the Pusher retries often, because the daemon is ending.
  void Hurry();
  bool idle() const;
  bool is_failing() const { return is_failing_; }  // At its last try.

 private:
  struct Post {
    std::string body;
    std::function<void()> answered;
  };

  void Run();
  void Trim();

  const std::unique_ptr<HttpClient> client_;
  const std::string path_;
  const size_t capacity_;
  Counters& counters_;
  RareLog failures_{60};
  std::atomic<bool> is_failing_ = false;

  mutable std::mutex mutex_;
  std::condition_variable changed_;
  std::deque<Post> queue_;
  bool in_flight_ = false;
  bool hurried_ = false;
  bool stopped_ = false;
  std::thread thread_;
};

}  // namespace gradwatch::daemon

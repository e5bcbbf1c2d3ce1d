#include "shim/send/sender.h"

#include <utility>

#include "shim/send/thread.h"

namespace gradwatch::shim {
namespace {

using namespace std::chrono_literals;

// The thread polls, so that the training thread never pays for waking it.
constexpr auto kPollEvery = 20ms;
constexpr auto kPollWhileEnding = 1ms;
constexpr auto kFlushFor = 1900ms;
constexpr auto kWaitForDevice = 1000ms;  // Of the flush; a device may hang in a collective.

}  // namespace

Sender::Sender(Collect collect, std::optional<Address> address, Hello hello)
    : collect_(std::move(collect)), courier_(std::move(address), std::move(hello)) {
  thread_ = StartThread("gradwatch", [this] {
    Run();
    courier_.LeaveUndelivered();
  });
}

Sender::~Sender() {
  End([] { return Goodbye(); });
}

void Sender::End(std::function<Goodbye()> goodbye) {
  if (!thread_.joinable()) return;
  {
    const std::lock_guard lock(mutex_);
    ending_ = {std::move(goodbye), Courier::Clock::now() + kFlushFor};
  }
  ending_set_.notify_one();
  thread_.join();
}

void Sender::Run() {
  std::optional<Ending> ending;
  bool said_goodbye = false;
  while (!courier_.done()) {
    const Progress progress = collect_(courier_);
    if (ending) {
      const auto left = ending->deadline - Courier::Clock::now();
      if (left.count() <= 0) return courier_.Complain("does not answer");
      if (!said_goodbye && (!progress.awaits_steps || left < kFlushFor - kWaitForDevice)) {
        courier_.End(ending->goodbye());
        said_goodbye = true;
      }
    }
    // A backlog is sent without a pause. Otherwise the pause lets steps gather into one batch.
    const bool busy = courier_.Work(progress.catalog, progress.heartbeat, kPollEvery) &&
                      (ending || courier_.buffered_bytes() > 0);

    std::unique_lock lock(mutex_);
    if (!busy) {
      ending_set_.wait_for(lock, ending ? kPollWhileEnding : kPollEvery,
                           [&] { return ending_ && !ending; });
    }
    ending = ending_;
  }
}

}  // namespace gradwatch::shim

#pragma once

#include <condition_variable>
#include <functional>
#include <mutex>
#include <optional>
#include <span>
#include <thread>

#include "shim/send/courier.h"

namespace gradwatch::shim {

// The thread that talks to the daemon. In each round it has finished steps pushed to the Courier,
// and lets the Courier work. Only End waits for it.
class Sender {
 public:
  struct Progress {
    std::span<const TensorInfo> catalog;  // It lasts until the next round.
    Heartbeat heartbeat;
    bool awaits_steps;  // Some have ended on the host, and not yet on the device.
  };
  using Collect = std::function<Progress(Courier&)>;

  // `collect` runs on the thread.
  Sender(Collect collect, std::optional<Address> address, Hello hello);
  ~Sender();

  // Delivers what is left, for two seconds at most. `goodbye` runs on the thread, after the last
  // step has been collected.
  void End(std::function<Goodbye()> goodbye);

  Mailbox& mailbox() { return courier_.mailbox(); }

 private:
  struct Ending {
    std::function<Goodbye()> goodbye;
    Courier::Clock::time_point deadline;
  };

  void Run();

  const Collect collect_;
  Courier courier_;  // The thread's own.

  std::mutex mutex_;
  std::condition_variable ending_set_;
  std::optional<Ending> ending_;

  std::thread thread_;
};

}  // namespace gradwatch::shim

#pragma once

#include <chrono>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "proto/address.h"
#include "proto/records.h"
#include "shim/send/link.h"
#include "shim/send/mailbox.h"
#include "shim/send/outbox.h"

namespace gradwatch::shim {

// Gets a rank's steps to the daemon: connects, sends the catalog, sends again what was not
// acknowledged, and says once, in the log, that something is wrong. The sender thread owns it.
class Courier {
 public:
  using Clock = std::chrono::steady_clock;

  static constexpr size_t kMaxBufferedBytes = size_t{16} << 20;

  // With no address, it throws everything away.
  Courier(std::optional<Address> address, Hello hello);

  void Push(const StepRecord& record);

  // Counts steps that were lost before they got here.
  void CountLost(uint64_t steps) { lost_ += steps; }

  // Sends `goodbye` after the last step.
  void End(Goodbye goodbye);

  // Does what can be done within `timeout`. Returns false if it only has to wait for more steps,
  // or for its next try at connecting.
  bool Work(std::span<const TensorInfo> catalog, const Heartbeat& heartbeat,
            std::chrono::milliseconds timeout);

  // After End: whether all has been delivered, or there is nobody to deliver it to.
  bool done() const { return done_; }

  // Notes the checkpoints that the daemon has not heard of in a file in the daemon's data folder.
  void LeaveUndelivered();

  // Logs, unless something was logged before.
  void Complain(const std::string& problem);

  // Any thread may use it.
  Mailbox& mailbox() { return mailbox_; }

  uint64_t dropped() const { return lost_ + outbox_.dropped(); }
  size_t buffered_bytes() const { return outbox_.bytes(); }

 private:
  Outbox::Worth WorthOf(const StepRecord& record);
  bool Connect();
  bool SendNext(std::span<const TensorInfo> catalog, const Heartbeat& heartbeat);
  void Fail(const absl::Status& status);

  const std::optional<Address> address_;
  const Hello hello_;
  Outbox outbox_{kMaxBufferedBytes};
  Mailbox mailbox_;
  uint64_t lost_ = 0;
  uint64_t steps_ = 0;
  bool previous_was_bad_ = false;
  bool complained_ = false;
  std::optional<Goodbye> goodbye_;
  std::string unheard_file_;
  bool done_ = false;

  std::unique_ptr<Link> link_;
  Clock::time_point next_try_;
  Clock::time_point last_sent_;
  bool greeted_ = false;
  size_t tensors_sent_ = 0;
  Batch batch_;  // Its steps stay until they are acknowledged, across streams.
  bool awaiting_ack_ = false;
};

}  // namespace gradwatch::shim

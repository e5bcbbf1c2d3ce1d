#include "shim/send/courier.h"

#include <algorithm>
#include <utility>

#include "absl/strings/str_cat.h"
#include "base/log.h"
#include "proto/codec.h"
#include "proto/unheard_file.h"
#include "shim/send/exit_status.h"

namespace gradwatch::shim {
namespace {

using namespace std::chrono_literals;

constexpr auto kRetryEvery = 250ms;
constexpr auto kRetryAfterRefusal = 10s;
constexpr auto kHeartbeatEvery = 500ms;
constexpr auto kComplainAfter = 5s;
constexpr auto kReconnectAfter = 60s;  // A TCP peer can vanish without a word.
constexpr size_t kBatchBytes = size_t{1} << 20;
constexpr size_t kBatchTensors = 4096;

bool IsRefusal(const absl::Status& status) {
  return absl::IsInvalidArgument(status) || absl::IsFailedPrecondition(status) ||
         absl::IsResourceExhausted(status) || absl::IsPermissionDenied(status);
}

}  // namespace

Courier::Courier(std::optional<Address> address, Hello hello)
    : address_(std::move(address)), hello_(std::move(hello)) {
  if (!address_) mailbox_.NoteUnreachable();
  ForgetExit();
}

void Courier::Push(const StepRecord& record) {
  if (record.vote) steps_ = record.sequence + 1;
  if (address_) outbox_.Push(EncodeStep(record), WorthOf(record));
}

Outbox::Worth Courier::WorthOf(const StepRecord& record) {
  const bool bad = record.origin || (record.vote && record.vote->nonfinite());
  if (std::exchange(previous_was_bad_, bad)) return Outbox::Worth::kEpisode;
  // The first step shows which weights the attempt began with.
  if (!bad) return record.sequence == 0 ? Outbox::Worth::kFirstBad : Outbox::Worth::kRoutine;
  const bool damaged = record.origin && record.origin->phase == Phase::kParameter;
  return record.guarded && !damaged ? Outbox::Worth::kFirstSkipped : Outbox::Worth::kFirstBad;
}

void Courier::End(Goodbye goodbye) {
  goodbye_ = std::move(goodbye);
  next_try_ = {};
  done_ = !address_;
}

bool Courier::Work(std::span<const TensorInfo> catalog, const Heartbeat& heartbeat,
                   std::chrono::milliseconds timeout) {
  if (!mailbox_.reachable()) LeaveUndelivered();
  if (!link_ && !Connect()) return false;
  if (link_->ready() && !SendNext(catalog, heartbeat)) return false;
  if (const absl::Status status = link_->Poll(timeout); !status.ok()) {
    Fail(status);
  } else if (!link_->ready()) {
    const auto waited = Clock::now() - last_sent_;
    if (waited > kComplainAfter) {
      Complain("does not answer");
      mailbox_.NoteUnreachable();
    }
    if (waited > kReconnectAfter) Fail(absl::DeadlineExceededError("no answer"));
  } else if (greeted_) {
    Ack ack = link_->ack();
    if (address_->is_unix() && !ack.unheard_file.empty()) unheard_file_ = ack.unheard_file;
    mailbox_.Deliver(std::move(ack), awaiting_ack_);
    if (std::exchange(awaiting_ack_, false)) {
      done_ = batch_.goodbye.has_value();
      if (done_ && goodbye_->clean()) ReportFailingExit(*address_, hello_, steps_);
      batch_ = {};
    }
  }
  return true;
}

bool Courier::Connect() {
  if (!address_ || Clock::now() < next_try_) return false;
  absl::StatusOr<std::unique_ptr<Link>> link = Link::Open(*address_);
  last_sent_ = Clock::now();
  if (!link.ok()) {
    Fail(link.status());
    return false;
  }
  link_ = *std::move(link);
  // An attempt that begins after End is the last.
  next_try_ = goodbye_ ? Clock::time_point::max() : Clock::time_point{};
  return true;
}

bool Courier::SendNext(std::span<const TensorInfo> catalog, const Heartbeat& heartbeat) {
  const bool has_news = !greeted_ || tensors_sent_ < catalog.size() || !batch_.steps.empty() ||
                        !outbox_.empty() || goodbye_ || mailbox_.WantsBatch();
  if (!has_news && Clock::now() - last_sent_ < kHeartbeatEvery) return false;

  batch_.hello = std::exchange(greeted_, true) ? std::nullopt : std::optional(hello_);
  const auto tensors =
      catalog.subspan(tensors_sent_, std::min(kBatchTensors, catalog.size() - tensors_sent_));
  batch_.tensors.assign(tensors.begin(), tensors.end());
  tensors_sent_ += tensors.size();
  batch_.heartbeat = heartbeat;
  batch_.dropped = dropped();
  last_sent_ = Clock::now();

  // Steps refer to the catalog, and a refused hello must not cost any, so they wait for both.
  if (batch_.hello || tensors_sent_ < catalog.size()) {
    link_->Send({.hello = batch_.hello, .tensors = batch_.tensors, .dropped = batch_.dropped});
    return true;
  }
  if (batch_.steps.empty()) batch_.steps = outbox_.Take(kBatchBytes);
  batch_.goodbye = outbox_.empty() ? goodbye_ : std::nullopt;
  mailbox_.Fill(batch_, tensors_sent_);
  link_->Send(batch_);
  awaiting_ack_ = true;
  return true;
}

void Courier::Fail(const absl::Status& status) {
  const bool refused = IsRefusal(status);
  // Over its rate limit, the daemon aborts the stream, and takes the same steps later.
  Complain(refused || absl::IsAborted(status)
               ? absl::StrCat("refused this rank: ", status.message())
           : greeted_ ? "has gone away"
           : address_->is_unix() && absl::IsUnavailable(status)
               ? "is not running"
               : absl::StrCat("cannot be reached: ", status.message()));
  if (refused && awaiting_ack_) {
    // Sending them again would only be refused again.
    lost_ += batch_.steps.size();
    batch_ = {};
    mailbox_.Deliver({}, /*of_filled_batch=*/true);
  }
  mailbox_.NoteUnreachable();
  done_ = goodbye_ && (!link_ || next_try_ == Clock::time_point::max());
  next_try_ =
      goodbye_ ? Clock::time_point{} : Clock::now() + (refused ? kRetryAfterRefusal : kRetryEvery);
  link_.reset();
  greeted_ = awaiting_ack_ = false;
  tensors_sent_ = 0;
}

void Courier::LeaveUndelivered() {
  if (!unheard_file_.empty()) AppendUnheard(unheard_file_, hello_.rank, mailbox_.TakeUndelivered());
}

void Courier::Complain(const std::string& problem) {
  if (!address_ || std::exchange(complained_, true)) return;
  Log(absl::StrCat("rank ", hello_.rank, ": the daemon at ", address_->ToString(), " ", problem,
                   ". Training is not affected; recent steps are kept, and sent once `gradwatch "
                   "serve` answers."));
}

}  // namespace gradwatch::shim

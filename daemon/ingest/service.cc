#include "daemon/ingest/service.h"

#include <thread>

#include "absl/cleanup/cleanup.h"
#include "absl/strings/str_cat.h"
#include "daemon/ingest/stream.h"

namespace gradwatch::daemon {
namespace {

// What a batch and a step cost beside their size, in bytes of summaries that take as long.
constexpr uint64_t kBatchCost = 16 << 10;
constexpr uint64_t kStepCost = 2 << 10;

// The id includes the key, so that nobody can spend another attempt's share. Never 0.
uint64_t IdOf(const v1::Hello& hello) {
  return StableHash(absl::StrCat(hello.key(), "\n", hello.job(), "\n", hello.attempt())) | 1;
}

}  // namespace

grpc::Status IngestService::Report(grpc::ServerContext* context,
                                   grpc::ServerReaderWriter<v1::Ack, v1::Batch>* wire) {
  const OpenStreams::Handle handle = streams_.Add(
      [&](const char* why) {
        CountRefusal(why);
        context->TryCancel();
      },
      Now());
  ++node_.counters().streams;
  const absl::Cleanup remove = [&] {
    streams_.Remove(handle);
    --node_.counters().streams;
  };

  IngestStream stream(node_);
  uint64_t attempt = 0;
  std::string job;
  std::shared_ptr<Scheduler::Share> share = scheduler_.ShareOf(attempt);
  for (v1::Batch message; wire->Read(&message);) {
    if (attempt == 0 && message.has_hello()) {
      attempt = IdOf(message.hello());
      job = Shortened(message.hello().job());
      share = scheduler_.ShareOf(attempt);
    }
    if (attempt != 0) streams_.Heard(handle, attempt, Now());
    absl::Status status = KeepToRate(*share, message, job);
    v1::Ack ack;
    if (status.ok()) {
      scheduler_.Run(*share, [&] {
        status = stream.Receive(message, Now());
        if (status.ok()) EncodeAck(stream.Acknowledge(), ack);
      });
    }
    if (!status.ok()) {
      CountRefusal(std::string(status.message()));
      return {static_cast<grpc::StatusCode>(status.code()), std::string(status.message())};
    }
    if (!wire->Write(ack)) break;
  }
  return grpc::Status::OK;
}

absl::Status IngestService::KeepToRate(Scheduler::Share& share, const v1::Batch& message,
                                       const std::string& job) {
  const uint64_t cost = kBatchCost + kStepCost * message.steps_size() + message.ByteSizeLong();
  const std::optional<Seconds> delay = scheduler_.Charge(share, cost, Now());
  if (delay == 0) return absl::OkStatus();
  const std::string why =
      absl::StrCat("the job '", Printable(job), "' sends more than the limit of ",
                   scheduler_.bytes_per_second(), " bytes a second (--max-rate)");
  // Unlike other refusals, this one tells the shim to keep the steps.
  if (!delay) return absl::AbortedError(why);
  ++node_.counters().batches_slowed;
  delays_.Log("slowed a stream: " + why);
  std::this_thread::sleep_for(std::chrono::duration<double>(*delay));
  return absl::OkStatus();
}

void IngestService::CountRefusal(const std::string& why) {
  ++node_.counters().streams_refused;
  refusals_.Log("refused a stream: " + why);
}

void IngestService::Tick(Seconds now) {
  streams_.EndStuck(now);
  scheduler_.Prune(now);
}

}  // namespace gradwatch::daemon

#include <algorithm>
#include <cmath>

#include "absl/strings/str_cat.h"
#include "base/enums.h"
#include "base/status.h"
#include "base/text.h"
#include "gradwatch/v1/ingest.pb.h"
#include "proto/codec.h"

namespace gradwatch {
namespace {

static_assert(std::size(kKinds) == v1::Kind_ARRAYSIZE, "a kind needs its row in kinds.h");
static_assert(std::size(kPhaseNames) == v1::Phase_ARRAYSIZE);

absl::Status CheckName(const char* what, const std::string& name) {
  if (name.size() <= kMaxNameBytes) return absl::OkStatus();
  return absl::InvalidArgumentError(
      absl::StrCat("the ", what, " has ", name.size(), " bytes; the limit is ", kMaxNameBytes));
}

// A path must stay as it is, so it is made printable only where it is shown.
absl::Status CheckPath(const std::string& path) {
  if (path.size() <= kMaxPathBytes && path.find('\0') == std::string::npos) return absl::OkStatus();
  return absl::InvalidArgumentError("a checkpoint's path is too long, or has a NUL");
}

void EncodeHello(const Hello& hello, v1::Hello& out) {
  out.set_wire_version(kWireVersion);
  out.set_job(hello.job);
  out.set_attempt(hello.attempt);
  out.set_key(hello.key);
  out.set_rank(hello.rank);
  out.set_world_size(hello.world_size);
  out.set_local_ranks(hello.local_ranks);
  out.set_host(hello.host);
  out.set_device(hello.device);
  out.set_pid(hello.pid);
  out.set_owner(hello.owner);
}

absl::StatusOr<Hello> DecodeHello(const v1::Hello& in) {
  if (in.wire_version() == 0 || in.wire_version() > kWireVersion) {
    return absl::FailedPreconditionError(absl::StrCat(
        "wire version ", in.wire_version(), " is unknown to this daemon, which speaks up to ",
        kWireVersion, "; upgrade the daemon"));
  }
  absl::Status status = CheckName("job name", in.job());
  status.Update(CheckName("attempt", in.attempt()));
  status.Update(CheckName("key", in.key()));
  status.Update(CheckName("owner", in.owner()));
  status.Update(CheckName("host name", in.host()));
  status.Update(CheckName("device name", in.device()));
  if (!status.ok()) return status;
  if (in.job().empty() || in.attempt().empty()) {
    return absl::InvalidArgumentError("the hello names no job or no attempt");
  }
  if (in.world_size() > kMaxWorldSize || in.rank() >= in.world_size() ||
      in.local_ranks() > in.world_size()) {
    return absl::InvalidArgumentError(absl::StrCat("rank ", in.rank(), " of ", in.world_size(),
                                                   " is not possible; the limit is ", kMaxWorldSize,
                                                   " ranks"));
  }
  return Hello{.job = Printable(in.job()),
               .attempt = Printable(in.attempt()),
               .key = in.key(),
               .rank = in.rank(),
               .world_size = in.world_size(),
               .local_ranks = in.local_ranks(),
               .host = Printable(in.host()),
               .device = Printable(in.device()),
               .pid = in.pid(),
               .owner = Printable(in.owner())};
}

void EncodeTensors(std::span<const TensorInfo> tensors, v1::Batch& message) {
  for (const TensorInfo& tensor : tensors) {
    v1::Tensor& out = *message.add_tensors();
    out.set_name(tensor.name);
    out.set_kind(static_cast<v1::Kind>(tensor.kind));
    out.set_owner(tensor.owner);
    out.set_copies(tensor.copies);
    out.set_data_parallel(tensor.data_parallel);
    out.set_scattered(tensor.scattered);
    out.set_may_differ(tensor.may_differ);
    out.set_dense(tensor.dense);
  }
}

std::vector<TensorInfo> DecodeTensors(const v1::Batch& message) {
  std::vector<TensorInfo> tensors;
  tensors.reserve(message.tensors_size());
  for (const v1::Tensor& in : message.tensors()) {
    tensors.push_back({.name = Printable(in.name()),
                       .kind = KnownOrFirst<Kind>(in.kind(), v1::Kind_ARRAYSIZE),
                       .owner = in.owner(),
                       .copies = in.copies(),
                       .data_parallel = in.data_parallel(),
                       .scattered = in.scattered(),
                       .may_differ = in.may_differ(),
                       .dense = in.dense()});
  }
  return tensors;
}

void EncodeGoodbye(const Goodbye& goodbye, v1::Goodbye& out) {
  out.set_last_applied(static_cast<v1::Applied>(goodbye.last_applied));
  out.set_error(goodbye.error);
  out.set_interrupted(goodbye.interrupted);
  if (!goodbye.crash) return;
  v1::Crash& crash = *out.mutable_crash();
  crash.set_error(goodbye.crash->error);
  crash.set_time(goodbye.crash->time);
  crash.set_sequence(goodbye.crash->sequence);
  crash.set_secondary(goodbye.crash->secondary);
  if (goodbye.crash->first) crash.set_first(*goodbye.crash->first);
}

Goodbye DecodeGoodbye(const v1::Goodbye& in) {
  Goodbye goodbye{.last_applied = KnownOrFirst<Applied>(in.last_applied(), v1::Applied_ARRAYSIZE),
                  .error = Printable(Shortened(in.error())),
                  .interrupted = in.interrupted()};
  if (in.has_crash()) {
    goodbye.crash = {.error = Printable(Shortened(in.crash().error())),
                     .time = std::isfinite(in.crash().time()) ? in.crash().time() : 0,
                     .sequence = std::min(in.crash().sequence(), kMaxSequence),
                     .secondary = in.crash().secondary()};
    if (in.crash().has_first()) goodbye.crash->first = in.crash().first();
  }
  return goodbye;
}

void ToMessage(const Checkpoint& checkpoint, v1::Checkpoint& out) {
  out.set_path(checkpoint.path);
  out.set_step(checkpoint.step);
  if (checkpoint.sequence) out.set_sequence(*checkpoint.sequence);
  out.set_state(static_cast<v1::Checkpoint::State>(checkpoint.state));
  out.set_seal(checkpoint.seal.hash);
  out.mutable_sealed_names()->Add(checkpoint.seal.names.begin(), checkpoint.seal.names.end());
  out.set_changed(checkpoint.changed);
  out.set_bytes(checkpoint.bytes);
  out.set_file_system(checkpoint.file_system);
  out.set_nonfinite(checkpoint.nonfinite);
  out.set_reading(checkpoint.reading);
  out.set_moved_from(checkpoint.moved_from);
  out.set_declarers(checkpoint.declarers);
  out.set_rank(checkpoint.rank);
  out.set_withdrawn(checkpoint.withdrawn);
}

absl::StatusOr<Checkpoint> FromMessage(const v1::Checkpoint& in) {
  GW_RETURN_IF_ERROR(CheckPath(in.path()));
  GW_RETURN_IF_ERROR(CheckPath(in.moved_from()));
  const auto in_range = [](int64_t number) {
    return number <= int64_t{kMaxSequence} && number >= -int64_t{kMaxSequence};
  };
  if (in.path().empty() || !in_range(in.step()) || !in_range(in.sequence()) ||
      static_cast<size_t>(in.sealed_names_size()) > kMaxSealedFiles) {
    return absl::InvalidArgumentError("a checkpoint has no path, or is out of range");
  }
  return Checkpoint{
      .path = in.path(),
      .step = in.step(),
      .sequence = in.has_sequence() ? std::optional(in.sequence()) : std::nullopt,
      .state = KnownOrFirst<Checkpoint::State>(in.state(), v1::Checkpoint::State_ARRAYSIZE),
      .seal = {in.seal(), {in.sealed_names().begin(), in.sealed_names().end()}},
      .changed = in.changed(),
      .bytes = in.bytes(),
      .file_system = in.file_system(),
      .nonfinite = in.nonfinite(),
      .reading = in.reading(),
      .moved_from = in.moved_from(),
      .declarers = in.declarers(),
      .rank = in.rank(),
      .withdrawn = in.withdrawn()};
}

void EncodeRemarks(const Batch& batch, v1::Batch& message) {
  message.set_asks_what_to_keep(batch.asks_what_to_keep);
  for (const Checkpoint& each : batch.checkpoints) ToMessage(each, *message.add_checkpoints());
  for (const Rerun& rerun : batch.reruns) {
    v1::Rerun& out = *message.add_reruns();
    out.set_sequence(rerun.sequence);
    out.set_outcome(static_cast<v1::Rerun::Outcome>(rerun.outcome));
    out.set_operation(rerun.operation);
    out.set_only_read(rerun.only_read);
    out.set_module(rerun.module);
    out.set_source(rerun.source);
    out.set_rank(rerun.rank);
  }
}

absl::Status DecodeRemarks(const v1::Batch& message, Batch& batch) {
  if (static_cast<size_t>(std::max(message.checkpoints_size(), message.reruns_size())) >
      kMaxRemarks) {
    return absl::ResourceExhaustedError(
        absl::StrCat("a batch can have at most ", kMaxRemarks, " checkpoints, and as many reruns"));
  }
  batch.asks_what_to_keep = message.asks_what_to_keep();
  for (const v1::Checkpoint& in : message.checkpoints()) {
    absl::StatusOr<Checkpoint> checkpoint = FromMessage(in);
    if (!checkpoint.ok()) return checkpoint.status();
    batch.checkpoints.push_back(*std::move(checkpoint));
  }
  for (const v1::Rerun& in : message.reruns()) {
    batch.reruns.push_back(
        {in.sequence(), KnownOrFirst<Rerun::Outcome>(in.outcome(), v1::Rerun::Outcome_ARRAYSIZE),
         Printable(Shortened(in.operation())), in.only_read(), Printable(Shortened(in.module())),
         Printable(Shortened(in.source())), in.rank()});
  }
  return absl::OkStatus();
}

}  // namespace

void EncodeBatch(const Batch& batch, v1::Batch& message) {
  EncodeRemarks(batch, message);
  if (batch.hello) EncodeHello(*batch.hello, *message.mutable_hello());
  EncodeTensors(batch.tensors, message);
  for (const std::string& step : batch.steps) message.add_steps(step);
  if (batch.heartbeat) {
    v1::Heartbeat& out = *message.mutable_heartbeat();
    out.set_sequence(batch.heartbeat->sequence);
    out.set_stage(static_cast<v1::Stage>(batch.heartbeat->stage));
    out.set_observations(batch.heartbeat->observations);
    out.set_saw_backward(batch.heartbeat->saw_backward);
    out.set_evaluations(batch.heartbeat->evaluations);
    out.set_paused(batch.heartbeat->paused);
    out.set_abandoned(batch.heartbeat->abandoned);
    out.set_abandoned_origin(batch.heartbeat->abandoned_origin);
    out.set_unwatched(batch.heartbeat->unwatched);
    out.set_stops_itself(batch.heartbeat->stops_itself);
    for (const std::string& each : batch.heartbeat->unseen) out.add_unseen(each);
  }
  if (batch.goodbye) EncodeGoodbye(*batch.goodbye, *message.mutable_goodbye());
  message.set_dropped(batch.dropped);
}

absl::StatusOr<Batch> DecodeBatch(v1::Batch& message) {
  Batch batch{.dropped = message.dropped()};
  if (message.has_hello()) {
    absl::StatusOr<Hello> hello = DecodeHello(message.hello());
    if (!hello.ok()) return hello.status();
    batch.hello = *std::move(hello);
  }
  if (static_cast<size_t>(message.tensors_size()) > kMaxTensors) {
    return absl::ResourceExhaustedError(absl::StrCat("more than ", kMaxTensors, " tensors"));
  }
  for (const v1::Tensor& tensor : message.tensors()) {
    if (absl::Status status = CheckName("tensor name", tensor.name()); !status.ok()) return status;
  }
  batch.tensors = DecodeTensors(message);
  for (std::string& step : *message.mutable_steps()) batch.steps.push_back(std::move(step));
  if (message.has_heartbeat()) {
    const v1::Heartbeat& in = message.heartbeat();
    batch.heartbeat = {.sequence = in.sequence(),
                       .stage = KnownOrFirst<Stage>(in.stage(), v1::Stage_ARRAYSIZE),
                       .observations = in.observations(),
                       .saw_backward = in.saw_backward(),
                       .evaluations = in.evaluations(),
                       .paused = in.paused(),
                       .abandoned = in.abandoned(),
                       .abandoned_origin = Printable(Shortened(in.abandoned_origin())),
                       .unwatched = Printable(Shortened(in.unwatched())),
                       .stops_itself = in.stops_itself()};
    for (int i = 0; i < std::min<int>(in.unseen_size(), kMaxUnseen); ++i) {
      batch.heartbeat->unseen.push_back(Printable(Shortened(in.unseen(i))));
    }
  }
  if (message.has_goodbye()) batch.goodbye = DecodeGoodbye(message.goodbye());
  GW_RETURN_IF_ERROR(DecodeRemarks(message, batch));
  return batch;
}

void EncodeAck(const Ack& ack, v1::Ack& message) {
  for (const News& news : ack.incidents) {
    v1::News& out = *message.add_incidents();
    out.set_id(news.id);
    out.set_json(news.json);
    out.set_stops(news.stops);
    out.set_pending(news.pending);
  }
  if (ack.judged) message.set_judged(*ack.judged);
  message.set_step_offset(ack.step_offset);
  message.set_unheard_file(ack.unheard_file);
  if (!ack.keep) return;
  v1::Keep& keep = *message.mutable_keep();
  for (const std::string& path : ack.keep->settled) keep.add_settled(path);
  for (const std::string& path : ack.keep->recent) keep.add_recent(path);
  keep.set_harmed(ack.keep->harmed);
}

Ack DecodeAck(const v1::Ack& message) {
  Ack ack{.step_offset = message.step_offset(), .unheard_file = message.unheard_file()};
  for (const v1::News& in : message.incidents()) {
    ack.incidents.push_back({in.id(), in.json(), in.stops(), in.pending()});
  }
  if (message.has_judged()) ack.judged = message.judged();
  if (const v1::Keep& keep = message.keep(); message.has_keep()) {
    ack.keep = {{keep.settled().begin(), keep.settled().end()},
                {keep.recent().begin(), keep.recent().end()},
                keep.harmed()};
  }
  return ack;
}

std::string EncodeCheckpoint(const Checkpoint& checkpoint) {
  v1::Checkpoint message;
  ToMessage(checkpoint, message);
  return message.SerializeAsString();
}

absl::StatusOr<Checkpoint> DecodeCheckpoint(std::string_view bytes) {
  v1::Checkpoint message;
  if (!message.ParseFromArray(bytes.data(), static_cast<int>(bytes.size()))) {
    return absl::DataLossError("a stored checkpoint is damaged");
  }
  return FromMessage(message);
}

std::string EncodeCatalog(std::span<const TensorInfo> catalog) {
  v1::Batch message;
  EncodeTensors(catalog, message);
  return message.SerializeAsString();
}

absl::StatusOr<std::vector<TensorInfo>> DecodeCatalog(std::string_view bytes) {
  v1::Batch message;
  if (!message.ParseFromArray(bytes.data(), static_cast<int>(bytes.size()))) {
    return absl::DataLossError("a stored tensor catalog is damaged");
  }
  return DecodeTensors(message);
}

}  // namespace gradwatch

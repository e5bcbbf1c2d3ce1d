// Between the records and their protobuf form. Decoding trusts nothing: it checks every length, id
// and limit, and makes every name printable.
#pragma once

#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "absl/status/statusor.h"
#include "proto/records.h"

namespace gradwatch {

namespace v1 {
class Ack;
class Batch;
}  // namespace v1

std::string EncodeStep(const StepRecord& record);

// `tensors` is the size of the rank's catalog.
absl::StatusOr<StepRecord> DecodeStep(std::string_view bytes, size_t tensors);

void EncodeBatch(const Batch& batch, v1::Batch& message);

// Moves the steps out of `message`, and leaves them encoded.
absl::StatusOr<Batch> DecodeBatch(v1::Batch& message);

void EncodeAck(const Ack& ack, v1::Ack& message);
Ack DecodeAck(const v1::Ack& message);

// A checkpoint, as the store keeps it.
std::string EncodeCheckpoint(const Checkpoint& checkpoint);
absl::StatusOr<Checkpoint> DecodeCheckpoint(std::string_view bytes);

// A rank's catalog, as the store keeps it.
std::string EncodeCatalog(std::span<const TensorInfo> catalog);
absl::StatusOr<std::vector<TensorInfo>> DecodeCatalog(std::string_view bytes);

}  // namespace gradwatch

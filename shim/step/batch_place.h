// Finds the micro-batch and the sample that a bad observation belongs to, and the job's notes on
// it.
#pragma once

#include <span>
#include <string>

#include "shim/step/plan.h"

namespace gradwatch::shim {

// `rows` are in execution order. A micro-batch begins where a forward pass follows a backward one.
// With `locates`, the first non-finite element of `rows[bad]` is one of the fault's.
BatchPlace PlaceInBatch(std::span<const TensorInfo> catalog, std::span<const Observation> rows,
                        size_t bad, bool locates, std::span<const Note> notes);

// "ids=[4, 7]; shard='a'", within kMaxNoteBytes.
std::string TextOf(std::span<const Note> notes);

}  // namespace gradwatch::shim

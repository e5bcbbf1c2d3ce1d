// Finds the micro-batch and the sample that a bad observation belongs to, and the job's notes on
// it.
#pragma once

#include <span>
#include <string>

#include "shim/step/plan.h"

namespace gradwatch::shim {

// Which sample of an observation is meant.
struct SampleChoice {
  bool first_nonfinite = false;    // The one that has that element.
  std::optional<uint32_t> number;  // Or this one,
  uint32_t of = 0;                 // of so many, if that is known.
};

// `rows` are in execution order. A micro-batch begins where a forward pass follows a backward one.
// `chosen` gets the notes that the place has as text.
BatchPlace PlaceInBatch(std::span<const TensorInfo> catalog, std::span<const Observation> rows,
                        size_t bad, SampleChoice sample, std::span<const Note> notes,
                        std::vector<Note>* chosen = nullptr);

// "ids=[4, 7]; shard='a'", within kMaxNoteBytes.
std::string TextOf(std::span<const Note> notes);

}  // namespace gradwatch::shim

#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "absl/status/status.h"
#include "kernels/ballot.h"
#include "kernels/frame.h"
#include "kernels/samples.h"
#include "kernels/task.h"
#include "kernels/update.h"

namespace gradwatch {

// A cudaStream_t. The CPU ignores it.
using Stream = void*;

// A finished step, back on the host.
struct Frame {
  FrameHeader header;
  std::vector<Row> rows;
};

// Runs the kernels of a step on one device. Every call only enqueues: the work happens in stream
// order, and each pointer passed is that device's memory, which must stay as it is until then. The
// spans themselves may be reused at once.
//
// A step is any number of Observe calls, on any streams, and then, on one stream, Vote, the
// caller's all-reduce of the ballot, ObserveIfNonFinite and Publish. A step may also go on after a
// Vote, and have another. The caller serialises these calls. One other thread calls Collect and
// progress.
class Backend {
 public:
  virtual ~Backend() = default;

  // Summarizes transient tensors, at least one, together. Then progress() returns `mark`.
  virtual absl::Status Observe(std::span<const Task> tasks, uint64_t mark, Stream stream) = 0;

  // The same for one tensor, and it fills the next rows with the sizes of that tensor's samples.
  // Not during a capture.
  virtual absl::Status ObserveBySample(const Task& task, const Samples& samples, uint64_t mark,
                                       Stream stream) = 0;

  // Fills the rows from `first` on with what the host has measured. Not during a capture. After
  // Vote, it must be on that stream.
  virtual absl::Status Write(std::span<const Row> rows, uint32_t first, Stream stream) = 0;

  // Moves the first `count` replay rows to the step's rows from `first` on, and zeroes them.
  virtual absl::Status TakeReplayed(uint32_t count, uint32_t first, Stream stream) = 0;

  // Between Vote and Publish, on their stream: copies the rows from `first` on. This call waits.
  virtual absl::Status Read(std::span<Row> rows, uint32_t first, Stream stream) = 0;

  // Fills kHistogramRows rows, from `row` on, or adds to them if they are replay rows. After Vote,
  // it must be on that stream.
  virtual absl::Status CountExponents(const Reading& reading, uint32_t row, Stream stream) = 0;

  // Fills one row for each reading, from `first` on. Not during a capture.
  virtual absl::Status MeasureUpdates(std::span<const UpdateReading> readings, uint32_t first,
                                      Stream stream) = 0;

  // Waits, in stream order, for the step's observations, summarizes `tasks`, and writes the ballot
  // of the first `rows` rows. Then progress() returns `mark`.
  virtual absl::Status Vote(std::span<const Task> tasks, uint32_t rows, double* ballot,
                            uint64_t mark, Stream stream) = 0;

  // Summarizes `tasks` if CallsForWeights(tally). Otherwise their rows are left as they are.
  virtual absl::Status ObserveIfNonFinite(std::span<const Task> tasks, const double* tally,
                                          Stream stream) = 0;

  // Sends the first `rows` rows to the host, and then sets progress() to 0. When too many
  // frames await Collect, the frame is lost, and leaves a gap in the sequence.
  virtual absl::Status Publish(uint64_t ticket, uint32_t rows, const double* tally, Scale scale,
                               Stream stream) = 0;

  // Whether work on `stream` is being recorded, to be replayed any number of times. When that
  // changes in the middle of a step, the rows observed so far are void.
  virtual bool Capturing(Stream stream) = 0;

  // Takes the oldest frame that has arrived, if any. Never waits.
  virtual bool Collect(Frame& frame) = 0;

  virtual uint64_t progress() const = 0;
};

}  // namespace gradwatch

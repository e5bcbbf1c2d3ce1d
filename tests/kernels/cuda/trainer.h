// Drives the CUDA back end as the Collector does.
#pragma once

#include <deque>
#include <utility>

#include "kernels/cuda/cuda.h"
#include "tests/catch.h"
#include "tests/kernels/cuda/runtime_double.h"

namespace gradwatch::testing {

class Trainer {
 public:
  Trainer() : backend_(*cuda::MakeBackend(0)) {}
  ~Trainer() { RunAll(); }

  // A tensor of four elements, which `stream` fills with `value` and so has a mean of `value`.
  Task Make(float value, cudaStream_t stream, Role::Use use = Role::kGradient) {
    std::vector<float>& memory = memory_.emplace_back(4, -1.0F);
    Enqueue(stream, [&memory, value] { memory.assign(4, value); });
    return {{TensorView::Contiguous(memory.data(), DType::kFloat32, 4)}, {.weight = 1, .use = use}};
  }

  void Observe(Task task, cudaStream_t stream) {
    task.row = backend_->Capturing(stream) ? kFirstReplayRow + replay_rows_++ : rows_++;
    REQUIRE_OK(backend_->Observe({&task, 1}, 7, stream));
  }

  void EndStep(std::vector<Task> gradients, cudaStream_t stream, std::vector<Task> if_bad = {}) {
    if (replay_rows_ > 0) REQUIRE_OK(backend_->TakeReplayed(replay_rows_, rows_, stream));
    rows_ += replay_rows_;
    for (Task& task : gradients) task.row = rows_++;
    REQUIRE_OK(backend_->Vote(gradients, rows_, tally, 9, stream));
    for (Task& task : if_bad) task.row = rows_++;
    REQUIRE_OK(backend_->ObserveIfNonFinite(if_bad, tally, stream));
    REQUIRE_OK(backend_->Publish(ticket_++, std::exchange(rows_, 0), tally, {&scale}, stream));
  }

  std::vector<Frame> Collect() {
    std::vector<Frame> frames;
    for (Frame frame; backend_->Collect(frame);) frames.push_back(frame);
    return frames;
  }

  std::unique_ptr<Backend>& backend() { return backend_; }

  double tally[kVoteSize] = {};
  float scale = 1;

 private:
  std::deque<std::vector<float>> memory_;
  std::unique_ptr<Backend> backend_;
  uint32_t rows_ = 0;
  uint32_t replay_rows_ = 0;
  uint64_t ticket_ = 0;
};

inline std::vector<double> Means(const Frame& frame) {
  std::vector<double> means;
  for (const Row& row : frame.rows) means.push_back(row.summary.mean);
  return means;
}

}  // namespace gradwatch::testing

#include "kernels/cpu/backend.h"

#include <algorithm>
#include <atomic>
#include <deque>
#include <mutex>
#include <utility>

#include "kernels/cpu/samples.h"
#include "kernels/cpu/summarize.h"
#include "kernels/cpu/update.h"

namespace gradwatch::cpu {
namespace {

// Of frames that await Collect. One frame is always allowed, and bad steps have as much again.
constexpr size_t kMaxWaitingBytes = size_t{16} << 20;

class CpuBackend final : public Backend {
 public:
  explicit CpuBackend(int threads) : threads_(threads) {}

  absl::Status Observe(std::span<const Task> tasks, uint64_t mark, Stream /*stream*/) override {
    Run(tasks);
    progress_ = mark;
    return absl::OkStatus();
  }

  absl::Status ObserveBySample(const Task& task, const Samples& samples, uint64_t mark,
                               Stream stream) override {
    rows_.resize(std::max<size_t>(rows_.size(), task.row + 1 + RowsOfSamples(samples.count)));
    MeasureSamples(task.reading, samples, &rows_[task.row + 1]);
    return Observe({&task, 1}, mark, stream);
  }

  absl::Status Write(std::span<const Row> rows, uint32_t first, Stream /*stream*/) override {
    rows_.resize(std::max(rows_.size(), first + rows.size()));
    std::copy(rows.begin(), rows.end(), rows_.begin() + first);
    return absl::OkStatus();
  }

  absl::Status TakeReplayed(uint32_t /*count*/, uint32_t /*first*/, Stream /*stream*/) override {
    return absl::FailedPreconditionError("the CPU has no graphs");
  }

  absl::Status Read(std::span<Row> rows, uint32_t first, Stream /*stream*/) override {
    std::copy_n(rows_.begin() + first, rows.size(), rows.begin());
    return absl::OkStatus();
  }

  absl::Status CountExponents(const Reading& reading, uint32_t row, Stream /*stream*/) override {
    const Histogram histogram = cpu::CountExponents(reading);
    rows_.resize(std::max<size_t>(rows_.size(), row + kHistogramRows));
    for (size_t i = 0; i < kHistogramRows; ++i) {
      rows_[row + i] = {};
      std::memcpy(static_cast<void*>(&rows_[row + i]), &histogram[i * kBinsPerRow],
                  kBinsPerRow * sizeof(uint64_t));
    }
    return absl::OkStatus();
  }

  absl::Status MeasureUpdates(std::span<const UpdateReading> readings, uint32_t first,
                              Stream stream) override {
    return Write(cpu::MeasureUpdates(readings, threads_), first, stream);
  }

  absl::Status Vote(std::span<const Task> tasks, uint32_t rows, double* ballot, uint64_t mark,
                    Stream /*stream*/) override {
    Run(tasks);
    Contribution contribution;
    for (uint32_t row = 0; row < rows; ++row) contribution.Add(rows_[row]);
    contribution.Write(ballot);
    progress_ = mark;
    return absl::OkStatus();
  }

  absl::Status ObserveIfNonFinite(std::span<const Task> tasks, const double* tally,
                                  Stream /*stream*/) override {
    if (CallsForWeights(tally)) Run(tasks);
    return absl::OkStatus();
  }

  absl::Status Publish(uint64_t ticket, uint32_t rows, const double* tally, Scale scale,
                       Stream /*stream*/) override {
    Frame frame;
    frame.header = {
        .sequence = published_++, .ticket = ticket, .loss_scale = scale.Read(), .rows = rows};
    std::copy_n(tally, kVoteSize, frame.header.tally);
    rows_.resize(rows);
    frame.rows = std::exchange(rows_, {});
    rows_.reserve(rows);

    const std::lock_guard lock(mutex_);
    const size_t room = kMaxWaitingBytes * (SawNonFinite(tally) ? 2 : 1);
    if (waiting_.empty() || waiting_bytes_ + FrameBytes(rows) <= room) {
      waiting_bytes_ += FrameBytes(rows);
      waiting_.push_back(std::move(frame));
    }
    progress_ = 0;
    return absl::OkStatus();
  }

  bool Capturing(Stream /*stream*/) override { return false; }

  bool Collect(Frame& frame) override {
    const std::lock_guard lock(mutex_);
    if (waiting_.empty()) return false;
    std::swap(frame, waiting_.front());
    waiting_.pop_front();
    waiting_bytes_ -= FrameBytes(frame.rows.size());
    return true;
  }

  uint64_t progress() const override { return progress_; }

 private:
  void Run(std::span<const Task> tasks) {
    int64_t bytes = 0;
    for (const Task& task : tasks) {
      bytes += task.reading.view.count * SizeOf(task.reading.view.dtype);
      if (task.row >= rows_.size()) rows_.resize(task.row + 1);
    }
    if (ThreadsFor(bytes, threads_) == 1) {
      for (const Task& task : tasks) rows_[task.row] = {Summarize(task.reading), task.role};
      return;
    }
    std::vector<Reading> readings;
    readings.reserve(tasks.size());
    for (const Task& task : tasks) readings.push_back(task.reading);
    const std::vector<Summary> summaries = Summarize(readings, threads_);
    for (size_t i = 0; i < tasks.size(); ++i) rows_[tasks[i].row] = {summaries[i], tasks[i].role};
  }

  const int threads_;
  std::vector<Row> rows_;
  uint64_t published_ = 0;
  std::atomic<uint64_t> progress_ = 0;

  std::mutex mutex_;
  std::deque<Frame> waiting_;
  size_t waiting_bytes_ = 0;
};

class CpuArray final : public DeviceArray {
 public:
  explicit CpuArray(std::span<const double> values) : values_(values.begin(), values.end()) {}

  double* data() override { return values_.data(); }

  absl::Status Copy(size_t to, size_t from, size_t count, Stream /*stream*/) override {
    std::copy_n(&values_[from], count, &values_[to]);
    return absl::OkStatus();
  }

  absl::StatusOr<std::vector<double>> Read(Stream /*stream*/) override { return values_; }

 private:
  std::vector<double> values_;
};

}  // namespace

std::unique_ptr<Backend> MakeBackend(int threads) { return std::make_unique<CpuBackend>(threads); }

std::unique_ptr<DeviceArray> MakeArray(std::span<const double> values) {
  return std::make_unique<CpuArray>(values);
}

}  // namespace gradwatch::cpu

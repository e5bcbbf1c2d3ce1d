#pragma once

#include <atomic>
#include <cstddef>
#include <future>
#include <vector>

namespace gradwatch::cpu {

// Calls `work` with each number below `count`, on this thread and `threads` - 1 others.
template <class Work>
void ForEachOnThreads(size_t count, int threads, const Work& work) {
  std::atomic<size_t> next = 0;
  const auto take = [&] {
    for (size_t i = next++; i < count; i = next++) work(i);
  };
  std::vector<std::future<void>> workers;
  for (int i = 1; i < threads; ++i) {
    // With both policies, a thread that cannot be started is no error.
    workers.push_back(std::async(std::launch::async | std::launch::deferred, take));
  }
  take();
  for (std::future<void>& worker : workers) worker.get();
}

}  // namespace gradwatch::cpu

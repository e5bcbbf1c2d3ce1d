#pragma once

#include <cstdint>
#include <functional>
#include <list>
#include <mutex>

#include "base/clock.h"

namespace gradwatch::daemon {

// Every stream holds a thread. This class ends streams that are stuck. When all places are taken,
// it ends a stream of the attempt that holds the most, so that no client can shut the others out.
class OpenStreams {
 public:
  static constexpr size_t kMaxStreams = 1024;
  static constexpr Seconds kHelloWithin = 5;
  // By then the rank is lost anyway, and it connects again if it wakes.
  static constexpr Seconds kLongestSilence = 90;

  struct Stream {
    std::function<void(const char* why)> end;  // Called under the lock, so it must not wait.
    Seconds heard = 0;
    uint64_t attempt = 0;  // 0 before the hello.
    bool ended = false;
  };
  using Handle = std::list<Stream>::iterator;

  Handle Add(std::function<void(const char* why)> end, Seconds now);
  void Heard(Handle stream, uint64_t attempt, Seconds now);
  void Remove(Handle stream);

  void EndStuck(Seconds now);

 private:
  void MakeRoom();
  void End(Stream& stream, const char* why);

  std::mutex mutex_;
  std::list<Stream> streams_;
  size_t ended_ = 0;  // Streams that have been ended but not yet removed.
};

}  // namespace gradwatch::daemon

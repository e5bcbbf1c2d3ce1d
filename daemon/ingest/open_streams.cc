#include "daemon/ingest/open_streams.h"

#include <map>
#include <utility>

namespace gradwatch::daemon {

OpenStreams::Handle OpenStreams::Add(std::function<void(const char* why)> end, Seconds now) {
  const std::lock_guard lock(mutex_);
  if (streams_.size() - ended_ >= kMaxStreams) MakeRoom();
  return streams_.insert(streams_.end(), {std::move(end), now});
}

void OpenStreams::Heard(Handle stream, uint64_t attempt, Seconds now) {
  const std::lock_guard lock(mutex_);
  stream->attempt = attempt;
  stream->heard = now;
}

void OpenStreams::Remove(Handle stream) {
  const std::lock_guard lock(mutex_);
  ended_ -= stream->ended ? 1 : 0;
  streams_.erase(stream);
}

void OpenStreams::EndStuck(Seconds now) {
  const std::lock_guard lock(mutex_);
  for (Stream& stream : streams_) {
    if (stream.attempt == 0 && now - stream.heard > kHelloWithin) End(stream, "it sent no hello");
    if (now - stream.heard > kLongestSilence) End(stream, "it has been silent for 90 s");
  }
}

void OpenStreams::MakeRoom() {
  std::map<uint64_t, size_t> held;
  for (const Stream& stream : streams_) held[stream.attempt] += stream.ended ? 0 : 1;
  Stream* chosen = nullptr;
  const auto excess = [&](const Stream& s) { return std::pair(held[s.attempt], -s.heard); };
  for (Stream& stream : streams_) {
    if (!stream.ended && (chosen == nullptr || excess(stream) > excess(*chosen))) chosen = &stream;
  }
  if (chosen != nullptr) End(*chosen, "a daemon takes at most 1024 streams");
}

void OpenStreams::End(Stream& stream, const char* why) {
  if (std::exchange(stream.ended, true)) return;
  ++ended_;
  stream.end(why);
}

}  // namespace gradwatch::daemon

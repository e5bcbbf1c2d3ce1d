#pragma once

#include <cstdint>
#include <cstdio>
#include <string>
#include <string_view>

namespace gradwatch::daemon {

// Writes scalars as TensorBoard reads them: Event messages, each framed with its length and CRCs.
class EventFile {
 public:
  explicit EventFile(std::FILE* file);

  void Add(std::string_view tag, double value);

  // Writes what has been added, as one step.
  void EndStep(int64_t step, double time);

 private:
  void Write(const std::string& event);

  std::FILE* const file_;
  std::string summary_;
};

}  // namespace gradwatch::daemon

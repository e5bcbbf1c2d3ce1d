#pragma once

#include <atomic>
#include <memory>
#include <string>
#include <vector>

#include "daemon/store/stores.h"

namespace gradwatch::daemon {

// What new attempts inherit through the archive. A thread reads from the archive what the attempt
// will need, and copies that into the data folder. The attempt then reads only the copy, so a slow
// or hung archive is never read under the Node's lock.
class Heritage {
 public:
  static constexpr char kFolder[] = "inherited";
  static constexpr size_t kMaxCopies = 4;  // The latest stay.
  static constexpr size_t kMaxCopyBytes = size_t{128} << 20;

  // With no `archive`, there is nothing to inherit.
  Heritage(std::string archive, const std::string& data_folder);

  struct Heir {
    AttemptRow row;
    Start start;
    Snapshot first;
    std::string offered;  // As for Lineage::Trace.
    std::vector<uint32_t> ranks;
  };

  // The flag is set when the copy is whole, or has failed. Null if there is nothing to wait for.
  std::shared_ptr<const std::atomic<bool>> Fetch(Heir heir);

  // The sources in the attempt's copy, if it has a copy.
  std::vector<Stores::Source> SourcesFor(const AttemptRow& attempt) const;

 private:
  std::string CopyOf(const AttemptRow& attempt) const;

  const std::string archive_;
  const std::string folder_;
  std::vector<std::shared_ptr<const std::atomic<bool>>> running_;
};

}  // namespace gradwatch::daemon

#pragma once

#include <map>
#include <memory>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "daemon/store/history.h"
#include "daemon/store/lineage.h"
#include "daemon/store/source_pool.h"

namespace gradwatch::daemon {

// The stores of one or more nodes, as the commands read them.
class Archive {
 public:
  struct Source {
    std::string name;  // For errors.
    SourcePool::Opener open;
  };

  // Reads the store in each folder, those in its subfolders, and `others`. NotFound if a folder has
  // none. By default, checkpoints are inspected on the caller's thread.
  static absl::StatusOr<std::unique_ptr<Archive>> Open(const std::vector<std::string>& folders,
                                                       const std::vector<Source>& others = {},
                                                       Inspect inspect = nullptr);

  // The same for a daemon's data folder, with `own` for the store that the daemon writes.
  static absl::StatusOr<std::unique_ptr<Archive>> OpenAround(const std::string& folder,
                                                             const Source& own,
                                                             const Inspect& inspect = nullptr);

  // Oldest first. Descent, and the order within a store, count for more than the clock.
  const std::vector<std::unique_ptr<History>>& attempts() const { return attempts_; }

  Lineage& lineage() { return *lineage_; }

  // Whether everything asked for so far could be read.
  absl::Status TakeStatus();

 private:
  absl::Status Add(const Source& source, bool with_incidents);
  void Order();
  void Sort();

  SourcePool pool_;
  std::vector<std::pair<std::string, std::unique_ptr<Reader>>> readers_;
  std::vector<std::unique_ptr<History>> attempts_;
  Lineage::Names by_name_;
  std::unique_ptr<Lineage> lineage_;
};

}  // namespace gradwatch::daemon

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
class Stores {
 public:
  struct Source {
    std::string name;  // For errors.
    SourcePool::Opener open;
    bool archived = false;
    bool dispensable = false;  // If it cannot be read, that puts no checkpoint in doubt.
    // The ranks of nodes that are left unread, since they are known to have seen what this source's
    // node has seen.
    std::vector<uint32_t> peers = {};

    static Source Unreadable(std::string name, const absl::Status& why) {
      return {std::move(name), [why] { return why; }};
    }
  };

  // Reads the store in each folder, those in its subfolders, and `others`. It goes on past those
  // that cannot be read, and fails if none can: with NotFound if there is nothing. By default,
  // checkpoints are inspected on the caller's thread.
  static absl::StatusOr<std::unique_ptr<Stores>> Open(const std::vector<std::string>& folders,
                                                      const std::vector<Source>& others = {},
                                                      Inspect inspect = nullptr);

  // The same for a daemon's data folder, with `own` for the store that the daemon writes.
  static absl::StatusOr<std::unique_ptr<Stores>> OpenAround(const std::string& folder,
                                                            const Source& own,
                                                            const Inspect& inspect = nullptr,
                                                            std::vector<Source> others = {});

  // Oldest first. Descent, and the order within a store, count for more than the clock.
  const std::vector<std::unique_ptr<History>>& attempts() const { return attempts_; }

  Lineage& lineage() { return *lineage_; }

  // What could not be read, of all that has been asked for so far. Each names its source.
  struct Gap {
    absl::Status why;
    bool dispensable;
  };
  std::vector<Gap> Gaps();

  // The first gap that is not dispensable.
  absl::Status status();

  // Whether a gap leaves nothing but what was read before an error.
  bool IsBroken();

 private:
  struct Opened {
    Source source;
    std::unique_ptr<Reader> reader;
    absl::Status status = {};
    bool answered = false;
  };

  void Add(const Source& source, bool with_incidents);
  void Order();
  void Sort();

  SourcePool pool_;
  std::vector<Opened> readers_;
  std::vector<std::unique_ptr<History>> attempts_;
  Lineage::Names by_name_;
  std::unique_ptr<Lineage> lineage_;
};

}  // namespace gradwatch::daemon

#pragma once

#include <list>
#include <memory>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "daemon/push/alerts.h"
#include "daemon/push/pusher.h"

namespace gradwatch::daemon {

// Tells Alertmanagers which incidents are active. The main thread uses it, and never waits for
// them.
class Alertmanagers {
 public:
  // Alertmanager forgets an alert that is not repeated.
  static constexpr Seconds kRepeatEvery = 60;

  static absl::StatusOr<std::unique_ptr<Alertmanagers>> Open(const std::vector<std::string>& urls,
                                                             const Node& node);

  explicit Alertmanagers(const Node& node) : node_(node) {}

  void Start(Telling tell, Home home) {
    tell_ = std::move(tell);
    home_ = std::move(home);
  }

  void Tick(Seconds now);

  // Sends what is active once more, and retries without pause from then on.
  void Finish(Seconds now);
  bool idle() const;

 private:
  const Node& node_;
  Telling tell_;
  Home home_;
  std::list<Pusher> pushers_;
  std::string sent_identity_;
  Seconds sent_at_ = 0;
};

}  // namespace gradwatch::daemon

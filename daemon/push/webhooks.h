#pragma once

#include <map>
#include <memory>
#include <set>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "daemon/live/node.h"
#include "daemon/push/bodies.h"
#include "daemon/push/ledger.h"
#include "daemon/push/pusher.h"

namespace gradwatch::daemon {

// Posts each incident to each webhook, once for each severity, however the daemon ends and starts.
// The main thread uses this class, and never waits for a webhook.
class Webhooks {
 public:
  static constexpr size_t kMaxWaitingPosts = 1000;  // For each webhook.
  // An incident that the last daemon did not deliver is news for this long.
  static constexpr Seconds kNewsFor = 24 * 3600;

  // Reads the store, so it comes before any rank can report. A webhook that the last daemon in this
  // folder did not have is owed nothing.
  static absl::StatusOr<std::unique_ptr<Webhooks>> Open(const std::vector<std::string>& urls,
                                                        const Node& node);

  Webhooks(const Node& node, std::string ledger, std::set<std::string> names)
      : node_(node), ledger_(std::move(ledger), std::move(names)) {}

  // Posts what the last daemon still owed.
  void Start(Home home);

  void Announce(const Incident& incident);

  // Another node posts the incident, so no later daemon here owes it.
  void LeaveToOthers(const Incident& incident);

  // Ends the pager's alerts for an incident that has healed, if this node has raised any.
  void Resolve(const Incident& incident);

  // From now on the posts are retried often, because the daemon is ending.
  void Hurry();
  bool idle() const;

 private:
  struct Webhook {
    std::string name;  // In the ledger.
    Service service;
    std::unique_ptr<Pusher> pusher;
    std::vector<Incident> owed;  // Until Start.
    // The keys of the owed posts, which may come again while they wait.
    std::set<std::string> resumed;
    std::set<std::string> left;  // The keys of the posts that were left to other nodes.
    std::multimap<std::string, std::string> paged;  // By incident, the pager's open alerts.
  };

  void Reconcile(Webhook& webhook, const std::vector<Incident>& stored);
  void Post(Webhook& webhook, const Incident& incident);
  static void NotePaged(Webhook& webhook, const Incident& incident);
  static void Resolve(Webhook& webhook, const std::string& id);
  void Save();

  const Node& node_;
  Home home_;
  Ledger ledger_;
  std::vector<Webhook> webhooks_;  // Their threads write to the ledger, so they end first.
};

}  // namespace gradwatch::daemon

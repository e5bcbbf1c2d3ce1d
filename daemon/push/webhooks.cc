#include "daemon/push/webhooks.h"

#include <algorithm>
#include <filesystem>
#include <utility>

#include "daemon/store/stores.h"

namespace gradwatch::daemon {
namespace {

// The warnings and critical incidents that may be news, or may yet change. They come from the store
// since a Node takes up only the attempts of its last minutes.
std::vector<Incident> RecentIncidents(const std::string& store) {
  constexpr Seconds kLongestSilence = 7 * Webhooks::kNewsFor;
  const auto stores = Stores::Open({}, {{store, [&] { return OpenFileSource(store); }}});
  if (!stores.ok()) return {};  // The Node meets the same damage, and logs it.
  std::vector<Incident> recent;
  for (const auto& attempt : (*stores)->attempts()) {
    if (WallTime() - attempt->row().updated > kLongestSilence) continue;
    for (Incident& incident : attempt->Incidents()) {
      if (incident.severity != Severity::kInfo) recent.push_back(std::move(incident));
    }
  }
  return recent;
}

}  // namespace

absl::StatusOr<std::unique_ptr<Webhooks>> Webhooks::Open(const std::vector<std::string>& urls,
                                                         const Node& node) {
  std::vector<Webhook> list;
  std::set<std::string> names;
  for (const std::string& url : urls) {
    auto client = HttpClient::For(url, "", HttpClient::Proxy::kFromEnvironment);
    if (!client.ok()) return client.status();
    absl::StatusOr<Service> service = Service::At(**client);
    if (!service.ok()) return service.status();
    if (!names.insert(Ledger::NameFor(url)).second) continue;
    list.push_back(
        {Ledger::NameFor(url), *std::move(service),
         std::make_unique<Pusher>(*std::move(client), "", kMaxWaitingPosts, node.counters())});
  }

  std::filesystem::path store;
  bool healthy = false;
  node.Inspect([&](const Node::View& view) {
    store = view.store.path();
    healthy = view.store.healthy();
  });
  auto webhooks =
      std::make_unique<Webhooks>(node, store.parent_path() / Ledger::kFile, std::move(names));
  webhooks->webhooks_ = std::move(list);
  if (healthy && !urls.empty()) {
    const std::vector<Incident> stored = RecentIncidents(store);
    for (Webhook& webhook : webhooks->webhooks_) webhooks->Reconcile(webhook, stored);
  }
  webhooks->Save();
  return webhooks;
}

void Webhooks::Reconcile(Webhook& webhook, const std::vector<Incident>& stored) {
  for (auto incident = stored.rbegin(); incident != stored.rend(); ++incident) {
    const Ledger::Post post(webhook.name, *incident);
    if (ledger_.Has(post)) {
      if (!incident->healed) NotePaged(webhook, *incident);
      continue;
    }
    if (ledger_.Knew(webhook.name) && !ledger_.MayHaveForgotten(post) &&
        WallTime() - post.raised < kNewsFor && webhook.owed.size() < kMaxWaitingPosts) {
      webhook.owed.push_back(*incident);
    } else if (incident->open || !ledger_.MayHaveForgotten(post)) {
      ledger_.Add(post);
    }
  }
  std::ranges::reverse(webhook.owed);
}

void Webhooks::Start(Home home) {
  home_ = std::move(home);
  for (Webhook& webhook : webhooks_) {
    for (const Incident& incident : std::exchange(webhook.owed, {})) {
      Post(webhook, incident);
      if (incident.healed) Resolve(webhook, incident.id);
      webhook.resumed.insert(Ledger::Post(webhook.name, incident).key);
    }
  }
}

void Webhooks::Announce(const Incident& incident) {
  for (Webhook& webhook : webhooks_) Post(webhook, incident);
}

void Webhooks::Post(Webhook& webhook, const Incident& incident) {
  const Ledger::Post post(webhook.name, incident);
  const bool was_left = webhook.left.erase(post.key) > 0;
  if ((ledger_.Has(post) && !was_left) || webhook.resumed.contains(post.key)) return;
  webhook.pusher->Push(BodyFor(webhook.service, incident, home_), [this, post] {
    ledger_.Add(post);
    Save();
  });
  NotePaged(webhook, incident);
}

void Webhooks::NotePaged(Webhook& webhook, const Incident& incident) {
  if (webhook.service.name != Service::Name::kPagerDuty) return;
  if (webhook.paged.size() >= kMaxWaitingPosts) webhook.paged.erase(webhook.paged.begin());
  webhook.paged.emplace(incident.id, PagerKeyOf(incident));
}

void Webhooks::LeaveToOthers(const Incident& incident) {
  for (Webhook& webhook : webhooks_) {
    const Ledger::Post post(webhook.name, incident);
    if (ledger_.Has(post)) continue;
    if (webhook.left.size() >= kMaxWaitingPosts) webhook.left.clear();
    webhook.left.insert(post.key);
    ledger_.Add(post);
  }
  if (!webhooks_.empty()) Save();
}

void Webhooks::Resolve(const Incident& incident) {
  for (Webhook& webhook : webhooks_) Resolve(webhook, incident.id);
}

void Webhooks::Resolve(Webhook& webhook, const std::string& id) {
  while (const auto alert = webhook.paged.extract(id)) {
    webhook.pusher->Push(Resolution(webhook.service, alert.mapped()));
  }
}

void Webhooks::Save() {
  // A folder whose store is damaged or full is left as it is.
  bool healthy = false;
  node_.Inspect([&](const Node::View& view) { healthy = view.store.healthy(); });
  if (healthy) ledger_.Save();
}

void Webhooks::Hurry() {
  for (Webhook& webhook : webhooks_) webhook.pusher->Hurry();
}

bool Webhooks::idle() const {
  return std::ranges::all_of(webhooks_, [](const Webhook& each) { return each.pusher->idle(); });
}

}  // namespace gradwatch::daemon

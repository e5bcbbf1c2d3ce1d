#include "daemon/push/alertmanagers.h"

#include <algorithm>
#include <utility>

namespace gradwatch::daemon {

absl::StatusOr<std::unique_ptr<Alertmanagers>> Alertmanagers::Open(
    const std::vector<std::string>& urls, const Node& node) {
  auto alertmanagers = std::make_unique<Alertmanagers>(node);
  for (const std::string& url : urls) {
    auto client = HttpClient::For(url);
    if (!client.ok()) return client.status();
    alertmanagers->pushers_.emplace_back(*std::move(client), "/api/v2/alerts", 1, node.counters());
  }
  return alertmanagers;
}

void Alertmanagers::Tick(Seconds now) {
  if (pushers_.empty()) return;
  node_.counters().reaches_alertmanager = !std::ranges::all_of(pushers_, &Pusher::is_failing);
  Alerts alerts = AlertsOf(node_, tell_, home_, now);
  if (alerts.identity == sent_identity_ && now - sent_at_ < kRepeatEvery) return;
  sent_identity_ = std::move(alerts.identity);
  sent_at_ = now;
  if (sent_identity_.empty()) return;
  for (Pusher& pusher : pushers_) pusher.Push(alerts.json);
}

void Alertmanagers::Finish(Seconds now) {
  sent_identity_.clear();
  Tick(now);
  std::ranges::for_each(pushers_, &Pusher::Hurry);
}

bool Alertmanagers::idle() const { return std::ranges::all_of(pushers_, &Pusher::idle); }

}  // namespace gradwatch::daemon

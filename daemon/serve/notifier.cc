#include "daemon/serve/notifier.h"

#include <algorithm>
#include <utility>

#include "absl/strings/str_cat.h"
#include "daemon/serve/alerts.h"
#include "daemon/serve/incident_json.h"
#include "kernels/status.h"

namespace gradwatch::daemon {

absl::StatusOr<std::unique_ptr<Notifier>> Notifier::Start(
    const std::vector<std::string>& alertmanagers, const std::vector<std::string>& webhooks,
    const Node& node) {
  auto notifier = std::make_unique<Notifier>(node);
  const auto add = [&](const char* flag, const std::string& url, const char* path, size_t room) {
    auto client = HttpClient::For(url);
    if (!client.ok()) {
      return absl::InvalidArgumentError(absl::StrCat(flag, ": ", client.status().message()));
    }
    notifier->pushers_.push_back(
        std::make_unique<Pusher>(*std::move(client), path, room, node.tally()));
    return absl::OkStatus();
  };
  for (const std::string& url : alertmanagers) {
    GW_RETURN_IF_ERROR(add("--alertmanager", url, "/api/v2/alerts", 1));
  }
  notifier->alertmanagers_ = alertmanagers.size();
  for (const std::string& url : webhooks) {
    GW_RETURN_IF_ERROR(add("--webhook", url, "", kMaxWaitingPosts));
  }
  return notifier;
}

void Notifier::Announce(const Incident& incident) {
  for (size_t i = alertmanagers_; i < pushers_.size(); ++i)
    pushers_[i]->Push(WebhookJson(incident));
}

void Notifier::Tick(Seconds now) {
  if (alertmanagers_ == 0) return;
  Alerts alerts = AlertsOf(node_, now);
  if (alerts.identity == sent_identity_ && now - sent_at_ < kRepeatEvery) return;
  sent_identity_ = std::move(alerts.identity);
  sent_at_ = now;
  if (sent_identity_.empty()) return;
  for (size_t i = 0; i < alertmanagers_; ++i) pushers_[i]->Push(alerts.json);
}

void Notifier::Finish(Seconds now) {
  sent_identity_.clear();
  Tick(now);
  for (const auto& pusher : pushers_) pusher->Hurry();
}

bool Notifier::idle() const {
  return std::all_of(pushers_.begin(), pushers_.end(), [](auto& pusher) { return pusher->idle(); });
}

}  // namespace gradwatch::daemon

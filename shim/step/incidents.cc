#include "shim/step/incidents.h"

#include <algorithm>
#include <nlohmann/json.hpp>
#include <utility>

namespace gradwatch::shim {

void Incidents::Read(std::vector<News> mail) {
  for (News& news : mail) {
    const auto incident = nlohmann::json::parse(news.json, nullptr, false);
    if (!incident.contains("severity")) continue;
    const nlohmann::json& word = incident["severity"];
    const int severity = word == "critical" ? 2 : word == "warning" ? 1 : 0;

    auto known = std::ranges::find_if(known_, [&](auto& each) { return each.news.id == news.id; });
    if (known == known_.end()) {
      if (known_.size() == kMaxIncidents) known_.erase(known_.begin());
      known = known_.emplace(known_.end());
    }
    if (severity > known->severity) {
      if (fresh_.size() == kMaxFresh) fresh_.erase(fresh_.begin());
      fresh_.push_back(news.json);
    }
    if (news.stops && severity >= static_cast<int>(stop_on_) && !reason_to_stop_) {
      reason_to_stop_ = news.json;
    }
    *known = {std::move(news), severity};
  }
}

std::vector<std::string> Incidents::All() const {
  std::vector<std::string> all;
  all.reserve(known_.size());
  for (const Known& each : known_) all.push_back(each.news.json);
  return all;
}

std::vector<std::string> Incidents::TakeFresh() { return std::exchange(fresh_, {}); }

bool Incidents::InDoubt() const {
  return std::ranges::any_of(known_, [](const Known& each) { return each.news.pending; });
}

}  // namespace gradwatch::shim

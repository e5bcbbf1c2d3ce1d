#include "daemon/views/home.h"

#include "absl/strings/str_cat.h"
#include "base/http_client.h"
#include "base/text.h"

namespace gradwatch::daemon {

std::string Home::Command(const Incident& incident, bool is_short) const {
  constexpr size_t kShortId = 6;
  std::string command = absl::StrCat(
      "gradwatch explain ", is_short ? incident.id.substr(0, kShortId) : incident.id, data_flags);
  if (!archived) return command;
  const std::string owner = OwnerOrOwn(incident.owner);
  return absl::StrCat(command, " --owner=", ShellWord(owner), " --job=", ShellWord(incident.job));
}

std::string Home::Details(const Incident& incident) const {
  return archived ? Command(incident) : absl::StrCat(Command(incident), " # on ", host);
}

std::string Home::Link(const Incident& incident) const {
  constexpr size_t kMaxLinkBytes = 1000;
  if (page.empty()) return "";
  const std::string attempt = "attempt=" + UrlEncoded(incident.attempt);
  std::string whole = absl::StrCat("job=", UrlEncoded(incident.job), "&", attempt);
  if (!incident.owner.empty()) absl::StrAppend(&whole, "&owner=", UrlEncoded(incident.owner));
  for (const std::string& query : {whole, attempt}) {
    if (page.size() + query.size() < kMaxLinkBytes) return absl::StrCat(page, "?", query);
  }
  return page;
}

}  // namespace gradwatch::daemon

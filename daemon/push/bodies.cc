#include "daemon/push/bodies.h"

#include <nlohmann/json.hpp>
#include <utility>
#include <vector>

#include "absl/strings/ascii.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"
#include "absl/strings/str_replace.h"
#include "base/text.h"
#include "daemon/incidents/wording.h"
#include "daemon/views/incident_json.h"

namespace gradwatch::daemon {
namespace {

using Json = nlohmann::json;

// Once escaped, these fit the tightest limits: 3,000 characters in a section of Slack's, 2,000 in
// Discord's content and 4,096 in its embed, and 1,024 in PagerDuty's summary.
constexpr size_t kMaxTitleBytes = 300;
constexpr size_t kMaxLineBytes = 580;

constexpr char kLinkText[] = "Open the page";

// An incident in plain text.
struct Note {
  bool critical;
  std::string title;
  std::vector<std::string> lines;
  std::string link;  // Or empty.
};

// Leaves out the middle, between two characters.
std::string Cut(const std::string& text, size_t bytes) {
  if (text.size() <= bytes) return text;
  const auto start_of = [&](size_t at) {
    while (at > 0 && (text[at] & 0xC0) == 0x80) --at;
    return at;
  };
  const size_t half = bytes / 2 - 4;
  return absl::StrCat(text.substr(0, start_of(half)), "...",
                      text.substr(start_of(text.size() - half)));
}

Note NoteOf(const Incident& incident, const Home& home) {
  const std::vector<Remark> story = LinesOf(incident);
  const size_t room = kMaxLineBytes * 3 / std::max<size_t>(story.size(), 3);
  const auto line = [room](std::string label, const std::string& text) {
    label[0] = absl::ascii_toupper(label[0]);
    return Cut(absl::StrCat(label, ": ", text), room);
  };
  const std::string severity = absl::AsciiStrToUpper(std::string(NameOf(incident.severity)));
  std::vector<std::string> lines;
  lines.reserve(story.size() + 1);
  for (const auto& [label, text] : story) lines.push_back(line(label, text));
  lines.push_back(Cut("Details: " + home.Details(incident), kMaxLineBytes));
  return {.critical = incident.severity == Severity::kCritical,
          .title = Cut(absl::StrCat(severity, " ", Headline(incident)), kMaxTitleBytes),
          .lines = lines,
          .link = home.Link(incident)};
}

std::string WithEntities(const std::string& text) {
  return absl::StrReplaceAll(text, {{"&", "&amp;"}, {"<", "&lt;"}, {">", "&gt;"}});
}

Json ForSlack(const Note& note) {
  Json blocks = Json::array();
  const auto add = [&](const Json& text) {
    blocks.push_back({{"type", "section"}, {"text", text}});
  };
  const auto add_plain = [&](const std::string& text) {
    add({{"type", "plain_text"}, {"text", WithEntities(text)}, {"emoji", false}});
  };
  add_plain(note.title);
  for (const std::string& line : note.lines) add_plain(line);
  if (!note.link.empty()) {
    add({{"type", "mrkdwn"},
         {"text", absl::StrCat("<", WithEntities(note.link), "|", kLinkText, ">")}});
  }
  // Beside blocks, the text is what a phone's notification shows.
  return {{"text", WithEntities(absl::StrCat(note.title, ". ", note.lines.front()))},
          {"blocks", blocks}};
}

Json ForDiscord(const Note& note) {
  const auto escaped = [](const std::string& text) {
    std::string out;
    for (const char c : text) {
      if (std::string_view("\\*_~`|[]<>@").find(c) != std::string_view::npos) out += '\\';
      out += c;
    }
    return out;
  };
  constexpr int kRed = 0xD93025;
  constexpr int kOrange = 0xF29900;
  const Json embed = {{"description", escaped(absl::StrJoin(note.lines, "\n"))},
                      {"color", note.critical ? kRed : kOrange}};
  // The link is text, so that one to a host with no domain cannot make the post invalid.
  const std::string link = note.link.empty() ? "" : absl::StrCat("\n<", note.link, ">");
  return {{"content", absl::StrCat("**", escaped(note.title), "**", link)},
          {"embeds", Json::array({embed})},
          {"allowed_mentions", {{"parse", Json::array()}}}};
}

Json ForTeams(const Note& note) {
  Json body = Json::array();
  // Unlike a TextBlock, a TextRun is not read as Markdown.
  const auto add = [&](Json run) {
    run["type"] = "TextRun";
    body.push_back({{"type", "RichTextBlock"}, {"inlines", Json::array({run})}});
  };
  add({{"text", note.title},
       {"weight", "bolder"},
       {"color", note.critical ? "attention" : "warning"}});
  for (const std::string& line : note.lines) add({{"text", line}});
  Json card = {{"$schema", "http://adaptivecards.io/schemas/adaptive-card.json"},
               {"type", "AdaptiveCard"},
               {"version", "1.2"},
               {"body", body}};
  if (!note.link.empty()) {
    card["actions"].push_back(
        {{"type", "Action.OpenUrl"}, {"title", kLinkText}, {"url", note.link}});
  }
  const Json attachment = {{"contentType", "application/vnd.microsoft.card.adaptive"},
                           {"contentUrl", nullptr},
                           {"content", card}};
  return {{"type", "message"}, {"attachments", Json::array({attachment})}};
}

Json ForGoogleChat(const Note& note) {
  Json section;
  for (const std::string& line : note.lines) {
    section["widgets"].push_back({{"textParagraph", {{"text", WithEntities(line)}}}});
  }
  if (!note.link.empty()) {
    const Json button = {{"text", kLinkText}, {"onClick", {{"openLink", {{"url", note.link}}}}}};
    section["widgets"].push_back({{"buttonList", {{"buttons", Json::array({button})}}}});
  }
  const Json card = {{"cardId", "incident"}, {"card", {{"sections", Json::array({section})}}}};
  // Outside a card nothing escapes <users/all>, so the brackets become look-alikes.
  return {{"text", absl::StrReplaceAll(note.title, {{"<", "\u2039"}, {">", "\u203a"}})},
          {"cardsV2", Json::array({card})}};
}

Json ForPagerDuty(const Note& note, const Incident& incident, const std::string& routing_key,
                  const Home& home) {
  Json details = Json::parse(WebhookJson(incident, home));
  details.erase("text");
  Json event = {{"routing_key", routing_key},
                {"event_action", "trigger"},
                {"dedup_key", PagerKeyOf(incident)},
                {"client", "gradwatch"},
                {"payload",
                 {{"summary", absl::StrCat(note.title, ". ", note.lines.front())},
                  {"source", home.host},
                  {"severity", NameOf(incident.severity)},
                  {"group", Cut(incident.job, kMaxTitleBytes / 2)},
                  {"class", NameOf(incident.kind)},
                  {"custom_details", details}}}};
  if (!note.link.empty()) event["links"].push_back({{"href", note.link}, {"text", kLinkText}});
  return event;
}

std::string Text(const Json& json) {
  return json.dump(-1, ' ', false, Json::error_handler_t::replace);
}

}  // namespace

// The key is alike on all of a job's nodes, in case several post. An escalation makes another
// alert, since an alert that someone has acknowledged wakes nobody again.
std::string PagerKeyOf(const Incident& incident) {
  return absl::StrFormat("gradwatch-%016x-%s-%d-%s",
                         StableHash(absl::StrCat(incident.job, "\n", incident.attempt)),
                         std::string(NameOf(incident.kind)), incident.first.sequence,
                         std::string(NameOf(incident.severity)));
}

std::string Resolution(const Service& service, const std::string& key) {
  return Text(
      {{"routing_key", service.routing_key}, {"event_action", "resolve"}, {"dedup_key", key}});
}

std::string BodyFor(const Service& service, const Incident& incident, const Home& home) {
  const Note note = NoteOf(incident, home);
  switch (service.name) {
    case Service::Name::kSlack:
      return Text(ForSlack(note));
    case Service::Name::kDiscord:
      return Text(ForDiscord(note));
    case Service::Name::kTeams:
      return Text(ForTeams(note));
    case Service::Name::kPowerAutomate: {
      Json both = Json::parse(WebhookJson(incident, home));
      both.update(ForTeams(note));
      return Text(both);
    }
    case Service::Name::kGoogleChat:
      return Text(ForGoogleChat(note));
    case Service::Name::kPagerDuty:
      return Text(ForPagerDuty(note, incident, service.routing_key, home));
    case Service::Name::kOther:
      break;
  }
  return WebhookJson(incident, home);
}

}  // namespace gradwatch::daemon

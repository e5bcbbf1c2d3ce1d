#include "daemon/views/page.h"

#include <algorithm>
#include <utility>

#include "absl/strings/str_replace.h"
#include "daemon/incidents/verdict.h"
#include "daemon/incidents/wording.h"
#include "daemon/store/user_values.h"
#include "daemon/views/page_values.h"

namespace gradwatch::daemon {
namespace {

constexpr char kTemplate[] =
#include "page.inc"
    ;

constexpr size_t kMaxIncidents = 100;
constexpr size_t kMaxExplained = 6;
constexpr size_t kMaxListed = 100;

PageJson Outline(const AttemptRow& row, Verdict verdict) {
  return {{"owner", row.owner},
          {"job", row.job},
          {"attempt", row.name},
          {"steps", row.steps},
          {"next", row.next_sequence},
          {"worldSize", row.world_size},
          {"overflowSteps", row.overflow_steps},
          {"updated", row.updated},
          {"verdict", NameOf(verdict)}};
}

PageJson EmptyPage() {
  PageJson page = {{"verdict", NameOf(Verdict::kNoData)}, {"job", "gradwatch"}};
  for (const char* list : {"curves", "columns", "layers", "series", "incidents", "others", "notes"})
    page[list] = PageJson::array();
  return page;
}

Curves CurvesOf(History& history, std::span<const Incident> incidents, Stretch stretch = {}) {
  Curves curves;
  for (const Incident& each : incidents) {
    if (each.kind == IncidentKind::kScalar) curves.Prefer(each.origin.tensor);
  }
  UserValues values(history);
  history.ForEachStep(
      [&](const StepRow& step, Applied) { curves.Add(step, values.ScalarsAt(step.sequence)); },
      stretch.first, stretch.last);
  return curves;
}

// With `history`, the worst get their tables, if they may have changed since the step `from`.
void AddIncidents(History* history, std::vector<Incident> incidents, uint64_t from,
                  PageJson& page) {
  constexpr int64_t kStepsInTables = 10;
  std::ranges::stable_sort(incidents, std::greater(), &Incident::weight);
  page["incidentCount"] = incidents.size();
  incidents.resize(std::min(incidents.size(), kMaxIncidents));
  for (const Incident& incident : incidents) {
    std::vector<Remark> story = LinesOf(incident);
    story.insert(story.end() - 1, {"safe", Safe(incident.safe)});
    PageJson lines = PageJson::array();
    for (const auto& [label, text] : story) lines.push_back(PageJson::array({label, text}));
    PageJson card = {{"id", incident.id},
                     {"kind", NameOf(incident.kind)},
                     {"severity", NameOf(incident.severity)},
                     {"first", {{"at", incident.first.sequence}, {"step", incident.first.step}}},
                     {"last", {{"at", incident.last.sequence}, {"step", incident.last.step}}},
                     {"open", incident.open},
                     {"lines", lines}};
    if (history != nullptr && page["incidents"].size() < kMaxExplained &&
        std::cmp_greater_equal(incident.raised.sequence + kStepsInTables, from)) {
      for (const Table& table : EvidenceFor(*history, incident))
        card["tables"].push_back(ToJson(table));
    }
    page["incidents"].push_back(std::move(card));
  }
}

PageJson DataOf(History* history, std::span<History* const> all, Stretch stretch, size_t overlays) {
  PageJson page = EmptyPage();
  if (history == nullptr) return page;
  const std::vector<Incident> incidents = history->Incidents();
  page.update(Outline(history->row(), VerdictOf(history->row(), incidents)));
  const std::string unheard = WhyUnheard(history->row(), incidents);
  page["unheard"] = unheard.empty() ? PageJson() : PageJson(unheard);
  if (const std::string part = history->WhichPart(); !part.empty()) page["notes"].push_back(part);
  page["unseen"] = history->row().unseen;
  const bool is_zoom = stretch.last != kMaxSequence;
  // More steps may arrive meanwhile. The script asks for them next.
  stretch.last = std::min(stretch.last, std::max<uint64_t>(history->row().next_sequence, 1) - 1);
  if (stretch.first <= stretch.last && history->row().next_sequence > 0) {
    const Curves curves = CurvesOf(*history, incidents, stretch);
    page["curves"] = curves.ToJson();
    if (curves.leaves_out_scalars()) page["moreScalars"] = true;
  }
  if (stretch.columns == 0) return page;
  AddColumns(*history, incidents, stretch, /*with_headroom=*/!is_zoom, page);
  AddIncidents(history, incidents, stretch.first, page);
  for (auto other = all.rbegin(); other != all.rend() && page["others"].size() < kMaxListed;
       ++other) {
    if (*other == history) continue;
    PageJson outline = Outline((*other)->row(), (*other)->verdict());
    if (page["others"].size() < overlays) outline["curves"] = CurvesOf(**other, incidents).ToJson();
    page["others"].push_back(std::move(outline));
  }
  return page;
}

// Last, since a gap may be found only when its part is read.
PageJson WithGaps(Stores& stores, PageJson page) {
  constexpr size_t kMaxNotes = 10;
  for (const Stores::Gap& gap : stores.Gaps()) {
    if (page["notes"].size() == kMaxNotes) break;
    page["notes"].push_back("This is partial: " + Printable(std::string(gap.why.message())));
  }
  return page;
}

std::string Text(const PageJson& page) {
  return page.dump(-1, ' ', true, PageJson::error_handler_t::replace);
}

std::string Html(const PageJson& page) {
  // With no "<" in it, no name can end the script element. The script only ever sets text.
  return absl::StrReplaceAll(kTemplate,
                             {{"{{data}}", absl::StrReplaceAll(Text(page), {{"<", "\\u003c"}})}});
}

}  // namespace

std::string RenderPage(Stores& stores, History* history, std::span<History* const> all,
                       PageIs kind) {
  PageJson page =
      WithGaps(stores, DataOf(history, all, {}, kind == PageIs::kReport ? kMaxOverlays : 0));
  page["live"] = kind == PageIs::kLive;
  return Html(page);
}

std::string RenderPageData(Stores& stores, History* history, std::span<History* const> all,
                           Stretch stretch) {
  return Text(WithGaps(stores, DataOf(history, all, stretch, 0)));
}

std::string RenderLogPage(std::span<const LoggedAttempt> attempts, const std::string& doubt) {
  PageJson page = EmptyPage();
  if (!doubt.empty()) page["notes"].push_back("No verdict: " + doubt + ".");
  for (auto each = attempts.rbegin(); each != attempts.rend(); ++each) {
    PageJson outline = Outline(each->row, VerdictOf(each->row, each->incidents));
    if (!doubt.empty()) outline["verdict"] = "no verdict";
    outline["curves"] = each->curves.ToJson();
    if (each != attempts.rbegin()) {
      page["others"].push_back(std::move(outline));
      continue;
    }
    page.update(outline);
    AddIncidents(nullptr, each->incidents, 0, page);
  }
  return Html(page);
}

}  // namespace gradwatch::daemon

#include "daemon/incidents/wording.h"

#include <cmath>
#include <utility>
#include <vector>

#include "absl/strings/ascii.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"
#include "absl/time/time.h"
#include "base/rank_ranges.h"
#include "daemon/incidents/spikes.h"

namespace gradwatch::daemon {
namespace {

std::string Amounts(const Origin& origin) {
  if (origin.inf == 0) return absl::StrCat(origin.nan, " NaN");
  if (origin.nan == 0) return absl::StrCat(origin.inf, " Inf");
  return absl::StrCat(origin.nan, " NaN, ", origin.inf, " Inf");
}

// Where a traced origin lies, and why that place and no other is named.
std::pair<std::string, const char*> PlaceAndReason(const Origin& origin) {
  const std::string name = Quoted(origin.tensor);
  const bool backward = origin.phase == Phase::kBackward;
  switch (origin.basis) {
    case Basis::kParameter:
      return {"in the weight " + name, "it was already bad when the step began"};
    case Basis::kOwnGradient:
      return {"in the backward pass, in the gradient of " + name,
              "the first weight whose gradient was bad"};
    case Basis::kReceived:
      return {(backward ? "in the gradient that reached module " : "in the model's input ") + name,
              "it was already bad when it entered this rank's model"};
    case Basis::kReduced:
      return {"in the reduced gradient of " + name, "no rank saw it before the all-reduce"};
    default:
      break;
  }
  if (origin.phase == Phase::kLoss) return {"in the loss", "no observed module made it"};
  if (backward && origin.tensor == "loss") {
    return {"in the backward pass of the loss", "the loss itself was finite"};
  }
  if (origin.tensor.starts_with(kOutputOf)) {
    return {"in the backward pass, in code that uses the output of module " +
                Quoted(origin.tensor.substr(kOutputOf.size())),
            "the observed modules after it passed on finite gradients"};
  }
  if (backward) {
    return {"in the backward pass of module " + name +
                (origin.or_beside ? ", or of other code that makes or uses its input" : ""),
            "its incoming gradient was finite"};
  }
  if (origin.tensor.starts_with(kInputOf)) {
    return {"in the forward pass, before module " + Quoted(origin.tensor.substr(kInputOf.size())),
            "all that was observed before it was finite"};
  }
  return {"in the forward pass of module " + name +
              (origin.or_beside ? ", or of the code that makes its input" : ""),
          "all that was observed before it was finite"};
}

std::string StepOf(const SafeStep& safe) {
  return absl::StrCat("step ", safe.step.value_or(0), safe.attempt.empty() ? "" : " of attempt ",
                      safe.attempt);
}

std::string Restart(const Incident& incident) {
  std::string from = incident.safe.step
                         ? absl::StrCat("restart from ", StepOf(incident.safe), " or earlier")
                         : "restart from before this attempt began";
  if (!incident.checkpoint) return from;
  return absl::StrCat(from, ": use ", Printable(incident.checkpoint->path), " (step ",
                      incident.checkpoint->step,
                      incident.checkpoint->checked ? ")" : "; not checked)");
}

std::string Clock(const char* format, double time) {
  return absl::FormatTime(format, absl::UnixEpoch() + absl::Seconds(time), absl::UTCTimeZone());
}

// Nothing for a log, which has no times.
std::string When(const Incident& incident) {
  if (incident.time <= 0) return "";
  const bool lasted = incident.last_time >= incident.time + 1;
  return absl::StrCat(Date(incident.time), lasted ? ", last seen " + Date(incident.last_time) : "");
}

std::string RerunAdvice(const Incident& incident) {
  if (!incident.rerun || incident.rerun->repeated() != false) return "";
  const std::string host = incident.origin.Named().host;
  return absl::StrCat("suspect the machine and not the data: have ",
                      host.empty() ? "the nodes" : host, " checked before it runs again; ");
}

std::string Advice(const Incident& incident) {
  if (incident.needs_restart && (!incident.healed || incident.after_harm)) {
    const std::string traced = SpikeAdvice(incident);
    const std::string how = traced.empty() ? incident.advice : "but first " + traced;
    return absl::StrCat(Restart(incident), how.empty() ? "" : ", ", how);
  }
  if (incident.after_harm) {
    return Restart(incident) + ", because another incident has harmed the weights";
  }
  if (FamilyOf(incident.kind) == Family::kHalt && incident.healed) return "nothing, it is over";
  if (incident.needs_restart) return "nothing: the run has recovered, and needs no going back";
  std::string advice = SpikeAdvice(incident);
  if (advice.empty()) {
    advice = incident.recurs()
                 ? "lower the learning rate, or Adam's beta2, before a spike turns into a "
                   "divergence; and see whether the spikes' batches have something in common"
                 : incident.advice;
  }
  if (!incident.stands() || incident.severity == Severity::kCritical) return advice;
  if (incident.is_doubt()) return absl::StrCat(advice, "; to be sure, ", Restart(incident));
  return absl::StrCat(advice, "; if this incident does not end soon, ", Restart(incident));
}

}  // namespace

std::string Number(double value) {
  if (std::isnan(value)) return "NaN";
  if (std::isinf(value)) return value > 0 ? "Inf" : "-Inf";
  const double magnitude = std::fabs(value);
  return magnitude >= 999.5 && magnitude < 1e6 ? absl::StrFormat("%.0f", value)
                                               : absl::StrFormat("%.3g", value);
}

std::string Date(double time) { return Clock("%Y-%m-%d %H:%M:%S UTC", time); }

std::string Quoted(const std::string& name) { return absl::StrCat("\"", name, "\""); }

std::string Counted(uint64_t count, std::string_view noun) {
  return absl::StrCat(count, " ", std::string(noun), count == 1 ? "" : "s");
}

std::string RankList(std::span<const uint32_t> ranks) {
  constexpr size_t kListed = 8;
  if (ranks.size() == 1) return absl::StrCat("rank ", ranks.front());
  const bool cut = ranks.size() > kListed;
  return absl::StrCat(
      "ranks ", absl::StrJoin(ranks.first(cut ? kListed - 1 : ranks.size() - 1), ", "), " and ",
      cut ? absl::StrCat(ranks.size() - (kListed - 1), " more") : absl::StrCat(ranks.back()));
}

std::string RankRanges(std::span<const uint32_t> ranks) {
  constexpr size_t kListed = 12;
  const std::vector<std::string> ranges = RangesOf(ranks);
  const size_t listed = std::min(ranges.size(), kListed);
  return absl::StrCat(absl::StrJoin(std::span(ranges).first(listed), ", "),
                      listed < ranges.size() ? ", ..." : "");
}

std::string Coverage(std::span<const uint32_t> ranks, uint32_t world_size) {
  std::vector<uint32_t> missing;
  for (uint32_t rank = 0; rank < world_size; ++rank) {
    if (!std::ranges::binary_search(ranks, rank)) missing.push_back(rank);
  }
  return missing.empty() ? "all " + Counted(world_size, "rank")
                         : absl::StrCat(world_size - missing.size(), " of ", world_size,
                                        " ranks; missing: ", RankRanges(missing));
}

std::string Headline(const Incident& incident) {
  const bool at_once = incident.raised.sequence <= incident.first.sequence;
  std::vector<std::string> remarks;
  if (!at_once) {
    remarks.push_back(absl::StrCat(
        "raised at step ", incident.raised.step,
        incident.raised_time > 0 ? Clock(", %H:%M:%S UTC", incident.raised_time) : ""));
  }
  if (incident.relative) remarks.emplace_back("steps are relative to this attempt's start");
  return absl::StrCat(std::string(NameOf(incident.kind)), " in ", incident.job,
                      at_once ? " at step " : " from step ", incident.first.step,
                      remarks.empty() ? "" : absl::StrCat(" (", absl::StrJoin(remarks, "; "), ")"));
}

std::string Began(const Incident& incident) {
  if (!incident.began.empty()) return incident.began;
  if (incident.origin.heard == 0) return "unknown: a log has no layers or ranks";
  if (incident.origin.elsewhere()) {
    const std::optional<uint32_t> rank = incident.origin.voted_rank;
    return absl::StrCat(rank ? absl::StrCat("rank ", *rank, ", whose node knows the layer")
                             : "on a rank that this daemon has not heard from",
                        "; the ranks here only received it");
  }
  const Origin origin = incident.origin.Named();
  if (origin.basis == Basis::kUnknown) return "unknown: none of the observed tensors shows it";
  std::string ranks;
  if (!origin.ranks.empty()) {
    ranks = absl::StrCat(RankList(origin.ranks),
                         origin.ranks.size() == 1 ? " on " + origin.host : " alike", ", ");
  }
  const auto [place, reason] = PlaceAndReason(origin);
  return absl::StrCat(ranks, place, " (", Amounts(origin), "; ", reason, ")");
}

std::string Evidence(const Incident& incident) {
  std::string text = incident.evidence;
  if (incident.spikes > 1) {
    // Odd rows that come close together are one episode to a rule.
    const size_t spikes = std::max<size_t>(incident.spikes, incident.origins.size());
    text = absl::StrCat(incident.recurs() ? "spikes keep coming: " : "", spikes,
                        " spikes since step ", incident.first.step, "; in the latest, ",
                        spikes > incident.spikes ? "from" : "at", " step ", incident.latest.step,
                        ", ", text);
  }
  for (const Precursor& each : incident.precursors) {
    absl::StrAppend(
        &text, &each == incident.precursors.data() ? "; before it came " : ", and ",
        each.spikes > 1 ? Counted(each.spikes, "spike") : std::string(NameOf(each.kind)));
    if (!each.origin.ranks.empty()) {
      absl::StrAppend(&text, " on ", RankList(each.origin.ranks));
    } else if (each.spikes == 1 && !each.origin.tensor.empty()) {
      absl::StrAppend(&text, " in ", Quoted(each.origin.tensor));
    }
    absl::StrAppend(&text, " from step ", each.first.step);
  }
  return text;
}

std::string Safe(const SafeStep& safe) {
  if (!safe.step) return "no step of this attempt is known to be safe";
  return absl::StrCat("the weights after ", StepOf(safe),
                      safe.sequence < -1 ? "; this attempt began with later ones" : "");
}

std::string Next(const Incident& incident) { return RerunAdvice(incident) + Advice(incident); }

std::string PlaceOf(const BatchPlace& place) {
  std::vector<std::string> parts;
  if (place.sample) parts.push_back(absl::StrCat("row ", *place.sample));
  if (place.micro_batch && place.micro_batches > 1) {
    parts.push_back(
        absl::StrCat("micro-batch ", *place.micro_batch, " (0 to ", place.micro_batches - 1, ")"));
  } else if (place.sample) {
    parts.emplace_back("the batch");
  }
  const std::string where = absl::StrJoin(parts, " of ");
  return absl::StrCat(where, where.empty() || place.notes.empty() ? "" : ": ", place.notes);
}

std::string Cause(const Incident& incident) {
  if (!incident.rerun || incident.awaits_rerun()) return "";
  const Rerun& rerun = *incident.rerun;
  if (rerun.outcome == Rerun::Outcome::kUnclear) {
    return "a rerun proves nothing: it failed, or was not quite the same step";
  }
  if (rerun.outcome == Rerun::Outcome::kNotRepeated) {
    return "all was finite in a rerun with the same data and random numbers";
  }
  const char* const again = rerun.outcome == Rerun::Outcome::kSameBits
                                ? "a rerun repeated it bit for bit"
                                : "a rerun repeated it, though with other bits";
  if (rerun.operation.empty()) return absl::StrCat(again, "; no operator shows where");
  return absl::StrCat(rerun.only_read ? "first read by " : "made by ", rerun.operation,
                      rerun.module.empty() ? "" : " in " + Quoted(rerun.module),
                      incident.origin.Named().ranks == std::vector{rerun.rank}
                          ? ""
                          : absl::StrCat(" on rank ", rerun.rank),
                      rerun.source.empty() ? "" : ", at ", rerun.source, "; ", again);
}

std::vector<Remark> LinesOf(const Incident& incident) {
  std::vector<Remark> lines = {
      {"began", Began(incident)},
      {"origin", SpikeOrigins(incident)},
      {"shared", incident.shared_note},
      {"sample", incident.origins.empty() ? PlaceOf(incident.origin.Named().batch) : ""},
      {"line", Cause(incident)},
      {FamilyOf(incident.kind) == Family::kNonFinite ? "spread" : "evidence", Evidence(incident)},
      {"when", When(incident)},
      {"next", Next(incident)}};
  std::erase_if(lines,
                [](const Remark& line) { return line.text.empty() && line.label != "next"; });
  return lines;
}

std::string Message(const Incident& incident) {
  std::string text = Headline(incident) + ".";
  for (auto& [label, words] : LinesOf(incident)) {
    label[0] = absl::ascii_toupper(label[0]);
    absl::StrAppend(&text, " ", label, ": ", words, ".");
  }
  return text;
}

}  // namespace gradwatch::daemon

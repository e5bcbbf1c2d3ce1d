// overflow, in a module's buffer: a forward pass can ruin BatchNorm's statistics even if the update
// is skipped.
//   warning   from a skipped step in which it went bad, since the loop may yet put it back
//   critical  once it is seen bad in a good step, or at the end
#include <map>
#include <utility>

#include "absl/strings/str_cat.h"
#include "daemon/incidents/wording.h"
#include "daemon/rules/rules.h"

namespace gradwatch::daemon {
namespace {

// -Inf does not count, since masks hold it.
bool IsBad(const Summary& summary) { return summary.nan + summary.pos_inf > 0; }

bool IsStatistic(std::string_view name) {
  return name.ends_with("running_mean") || name.ends_with("running_var");
}

class BufferRule final : public Rule {
 public:
  explicit BufferRule(const Settings& settings) : settings_(settings) {}

  std::string_view name() const override { return "buffer"; }
  bool inherits() const override { return false; }
  int64_t reach() const override { return starts_.empty() ? kNoReach : SequenceOf(seen_sound_); }
  int64_t clear_steps() const override { return 1; }

  Answer Check(const ClosedStep& step) override {
    blind_ |= step.ranks.empty();
    // The overflow rule tells of bad weights, and of the bad pass in which a process has ended.
    const bool is_cut = !step.finished && !step.abandoned && step.origin.phase == Phase::kForward;
    if (step.bad_parameter || is_cut) return Unknown{};
    const Reading reading = Read(step);
    const bool unconfirmed = step.overflow();
    if (reading.origin) {
      if (!finding_) Begin(step, *reading.origin);
      if (!unconfirmed) finding_->severity = Severity::kCritical;
    } else if (reading.all_sound) {
      finding_.reset();
      if (step.finished) seen_sound_ = PointOf(step);
    }
    previous_ = PointOf(step);
    awaits_outcome_ = unconfirmed && reading.origin;
    if (finding_) return finding_->severity == Severity::kCritical ? Answer(*finding_) : Unknown{};
    return reading.all_sound ? Answer(Clear{}) : Unknown{};
  }

  std::optional<Finding> Resolve(Applied applied) override {
    return std::exchange(awaits_outcome_, false) && applied == Applied::kNo ? finding_
                                                                            : std::nullopt;
  }

 private:
  // What a buffer was when it was first read.
  enum class Start : uint8_t { kSound, kBadByDesign, kNotKnown };

  struct Reading {
    std::optional<Origin> origin;  // Of the first buffer that has gone bad.
    bool all_sound = false;
  };

  Reading Read(const ClosedStep& step) {
    Reading reading;
    bool any = false;
    bool doubt = step.partial;
    for (const auto& [rank, record] : step.ranks) {
      for (const Observation& seen : record.observations) {
        const TensorInfo& tensor = rank->catalog[seen.tensor];
        if (tensor.kind != Kind::kBuffer || settings_.Silences(tensor.name)) continue;
        any = true;
        const bool bad = IsBad(seen.summary);
        const Start first = !bad || IsStatistic(tensor.name) ? Start::kSound
                            : blind_                         ? Start::kNotKnown
                                                             : Start::kBadByDesign;
        Start& start = starts_.try_emplace({rank->number, seen.tensor}, first).first->second;
        if (!bad && start == Start::kNotKnown) start = Start::kSound;
        doubt |= start == Start::kNotKnown;
        if (!bad || start != Start::kSound) continue;
        if (!reading.origin) {
          reading.origin = Origin{.host = rank->host,
                                  .phase = Phase::kParameter,
                                  .tensor = tensor.name,
                                  .basis = Basis::kParameter};
        }
        if (reading.origin->tensor == tensor.name) reading.origin->ranks.push_back(rank->number);
      }
    }
    reading.all_sound = any && !doubt && !reading.origin;
    return reading;
  }

  void Begin(const ClosedStep& step, const Origin& origin) {
    // A bad forward pass dates the damage. Otherwise it may be as old as the last reading.
    const bool dated = seen_sound_ && (step.bad_loss || step.origin.phase == Phase::kForward);
    finding_ = {
        .kind = IncidentKind::kOverflow,
        .severity = Severity::kWarning,
        .first = PointOf(step),
        .before = dated ? previous_ : seen_sound_,
        .harmful = true,
        .needs_restart = true,
        .origin = origin,
        .began = absl::StrCat(RankList(origin.ranks), " on ", origin.host, ", in the buffer ",
                              Quoted(origin.tensor)),
        .evidence = "to evaluation and to every checkpoint, even while the training loss is finite",
        .advice = "and put the buffers back whenever the loop skips a batch"};
  }

  const Settings& settings_;
  std::map<std::pair<uint32_t, uint32_t>, Start> starts_;  // By rank, and its id for the buffer.
  bool blind_ = false;  // Some steps have gone by without their tensors.
  std::optional<Finding> finding_;
  bool awaits_outcome_ = false;
  std::optional<Point> previous_;
  std::optional<Point> seen_sound_;
};

}  // namespace

RuleEntry BufferEntry() { return {Make<BufferRule>}; }

}  // namespace gradwatch::daemon

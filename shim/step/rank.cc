#include "shim/step/rank.h"

#include <filesystem>
#include <utility>

#include "kernels/cpu/summarize.h"

namespace gradwatch::shim {

void Rank::Open(std::unique_ptr<Backend> backend, Collector::Options options, Summarize summarize) {
  options.stops_itself = stop_on_ != StopOn::kNever;
  threads_ = options.threads;
  has_peers_ = options.hello.world_size > 1;
  summarize_ = std::move(summarize);
  collector_ = std::make_unique<Collector>(std::move(backend), std::move(options));
}

std::vector<VoteEntry> Rank::Requests() {
  ReadMail(false);
  const std::lock_guard lock(mutex_);
  std::vector<VoteEntry> entries;
  if (incidents_.reason_to_stop()) entries.push_back(kStop);
  if (saved_) entries.push_back(kSaved);
  if (has_peers_ && !IsHeard()) entries.push_back(kUnheard);
  return entries;
}

bool Rank::IsHeard() { return mailbox() != nullptr && mailbox()->reachable(); }

absl::Status Rank::Finish(StepFacts facts, std::span<const Item> if_nonfinite, const double* tally,
                          Scale loss_scale, Stream stream) {
  if (!collector_) return absl::OkStatus();
  {
    const std::lock_guard lock(mutex_);
    facts.notes = std::exchange(notes_, {});
    facts.scalars = std::exchange(scalars_, {});
    facts.resumed_from = std::exchange(resumed_from_, {});
    has_stepped_ = true;
    saved_ = false;
  }
  return collector_->Finish(facts, if_nonfinite, tally, loss_scale, stream);
}

bool Rank::WantsRates() const {
  if (collector_ && collector_->Sends(Kind::kWeightChange)) return true;
  const std::lock_guard lock(mutex_);
  return !has_stepped_ || saved_;
}

void Rank::AddNote(Note note) {
  if (note.values.size() > kMaxNoteItems) note.values.resize(kMaxNoteItems);
  for (std::string& value : note.values) {
    if (value.size() > kMaxNoteBytes) value.resize(kMaxNoteBytes);
  }
  const std::lock_guard lock(mutex_);
  if (collector_ && notes_.size() < kMaxNotes) notes_.push_back(std::move(note));
}

void Rank::AddScalar(GivenScalar scalar) {
  const std::lock_guard lock(mutex_);
  if (collector_ && scalars_.size() < kMaxScalarValues) scalars_.push_back(scalar);
}

void Rank::SetResumedFrom(std::string path) {
  const std::lock_guard lock(mutex_);
  if (!has_stepped_) resumed_from_ = std::move(path);
}

bool Rank::Pause(bool begins) {
  const std::lock_guard lock(mutex_);
  pauses_ = std::max(pauses_ + (begins ? 1 : -1), 0);
  if (collector_) collector_->SetPaused(pauses_ > 0);
  return pauses_ > 0;
}

void Rank::DeclareCheckpoint(const std::string& path, std::span<const Item> items,
                             std::vector<double> rates, bool held, Stream stream) {
  if (mailbox() == nullptr) return;
  if (collector_->Latest().steps == 0) {
    // Lightning saves the checkpoint that it has resumed from again. Other weights are unknown.
    const std::lock_guard lock(mutex_);
    if (path != resumed_from_) return;
    items = {};
  }
  StepRecord reading{.weights = ReadNow(items, stream), .rates = std::move(rates)};
  if (!collector_->DeclareCheckpoint(path, std::move(reading), held)) return;
  WithRotation([&](Rotation& rotation) { rotation.Add(path); });
  const std::lock_guard lock(mutex_);
  saved_ |= !items.empty();
}

void Rank::WithdrawCheckpoint(const std::string& path) {
  if (mailbox() == nullptr) return;
  const StepCount latest = collector_->Latest();
  if (latest.steps == 0) return;
  Checkpoint checkpoint{path, latest.number, latest.steps - 1};
  checkpoint.withdrawn = true;
  mailbox()->Post(std::move(checkpoint));
}

// Returns nothing if the device has no memory to spare. The next vote reads the weights in any
// case.
std::vector<Observation> Rank::ReadNow(std::span<const Item> items, Stream stream) const {
  std::vector<Observation> found;
  for (const bool on_host : {true, false}) {
    std::vector<Reading> readings;
    for (const Item& item : items) {
      if ((item.offloaded || !summarize_) != on_host) continue;
      readings.emplace_back(item.reading).any_order = true;
      found.push_back({item.tensor, item.reading.view.dtype});
    }
    if (readings.empty()) continue;
    const auto summaries =
        on_host ? absl::StatusOr<std::vector<Summary>>(cpu::Summarize(readings, threads_))
                : summarize_(readings, stream);
    if (!summaries.ok()) return {};
    for (size_t i = 0; i < readings.size(); ++i) {
      found[found.size() - readings.size() + i].summary = (*summaries)[i];
    }
  }
  return found;
}

void Rank::ReadMail(bool wait) {
  Mailbox* const mail = mailbox();
  if (mail == nullptr) return;
  if (wait && !closed_) {
    mail->AwaitJudgement(collector_->Latest().steps, std::chrono::seconds(1));
    if (std::optional<Keep> keep = mail->TakeKeep()) {
      WithRotation([&](Rotation& rotation) { rotation.Hear(*std::move(keep)); });
    }
  }
  WithIncidents([&](Incidents& incidents) { incidents.Read(mail->TakeNews()); });
}

void Rank::Post(Rerun rerun) {
  if (mailbox() == nullptr) return;
  rerun.sequence = collector_->Latest().steps - 1;
  mailbox()->Post(std::move(rerun));
}

void Rank::SetAside(const std::string& path, const std::string& folder) {
  const auto aside = WithRotation([&](Rotation& it) { return it.SetAside(path, folder); });
  if (aside && mailbox() != nullptr)
    mailbox()->Post(Checkpoint{.path = *aside, .moved_from = path});
}

void Rank::DeleteReleased() {
  for (const std::string& path : WithRotation([](Rotation& it) { return it.Released(); })) {
    std::error_code ignored;
    std::filesystem::remove_all(path, ignored);
  }
}

int64_t Rank::StepOffset() { return mailbox() == nullptr ? 0 : mailbox()->step_offset(); }

void Rank::Close(Collector::Ending ending, std::span<const Item> items, double* scratch,
                 Stream stream) {
  if (!collector_) return;
  {
    const std::lock_guard lock(mutex_);
    ending.scalars = std::exchange(scalars_, {});
  }
  collector_->Close(std::move(ending), items, scratch, stream);
  ReadMail(false);
  closed_ = true;
}

}  // namespace gradwatch::shim

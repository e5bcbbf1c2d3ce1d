#pragma once

#include <cstdint>
#include <limits>
#include <memory>
#include <optional>
#include <set>
#include <span>
#include <vector>

#include "absl/status/status.h"
#include "base/clock.h"
#include "daemon/incidents/engine.h"
#include "daemon/live/detail.h"
#include "daemon/live/gauges.h"
#include "daemon/live/heritage.h"
#include "daemon/live/inspector.h"
#include "daemon/live/saves.h"
#include "daemon/merge/merger.h"
#include "daemon/merge/roster.h"
#include "daemon/rules/settings.h"
#include "daemon/store/store.h"

namespace gradwatch::daemon {

// One attempt of one job on this node: its records pass through merge, rules and store, in that
// order. The Node's lock guards it, and the Node opens and commits the store's transaction.
//
// While none of its ranks is there, it rests: it has its ranks, latest step and incidents, but no
// catalogs and no baselines. A rank that joins wakes it, and it reads those from the store again.
class Attempt {
 public:
  static constexpr size_t kMaxLocalRanks = 256;
  static constexpr Seconds kForHeritage = 10;
  static constexpr Seconds kForHeritageInTrouble = 1;  // After an overflow, or a rank's end.

  // What the Node shares with its attempts.
  struct Context {
    Store& store;
    Inspector& inspector;
    const Launch& launch;
    Heritage& heritage;
  };

  // Carries on from whatever the store has for `row`, at rest.
  Attempt(AttemptRow row, const Context& context, const Settings& settings, Seconds now);

  // `stream` is the id of the rank's new stream, which replaces any earlier one.
  absl::Status Join(const Hello& hello, uint64_t stream, Seconds now);
  void Leave(uint32_t number, Seconds now);

  // Takes the part of a rank's catalog that begins at `first`.
  absl::Status AddTensors(uint32_t number, size_t first, std::span<const TensorInfo> tensors);

  // `steps` are those of `batch`, decoded.
  void Receive(uint32_t number, const Batch& batch, std::vector<StepRecord> steps, Seconds now);

  // Closes the steps that can be closed.
  void Advance(Seconds now);

  void CheckTime(Seconds now) {
    if (!awaits_heritage()) engine_->OnTime(roster_, now, WallTime());
  }

  // The first step waits while the archive is read, since the rules must know the line before it.
  bool awaits_heritage() const { return held_step_.has_value(); }
  void StopAwaitingHeritage() { held_until_ = std::numeric_limits<Seconds>::lowest(); }

  // Forgets how long the ranks have been quiet.
  void ResetClocks(Seconds now);

  // The daemon was busy or paused for `delay`, and ranks that have no stream could not connect.
  void Excuse(Seconds delay, Seconds now);

  // A later attempt of the job has begun.
  void Supersede();

  void NoteLaunch(Launch launch, Seconds now);

  // Looks again at the checkpoints that incidents name. Returns whether Save has news.
  bool ReviewCheckpoints(Seconds now);

  Keep WhatToKeep();

  struct Change {
    const Incident* incident;
    bool is_new;
  };

  // Writes what has changed, and returns the incidents among it.
  std::vector<Change> Save(Seconds now);
  void OnCommit(bool stored);

  // Whether its ranks have ended or are lost, and all their steps have closed.
  bool CanRest(Seconds now) const;
  // After Save, and with no stream open.
  void Rest();
  // For an attempt that rests. Its metrics are then brief.
  void DropDetail() {
    detail_.reset();
    brief_ = true;
  }

  const AttemptRow& row() const { return row_; }
  const std::optional<Start>& start() const { return start_; }
  std::span<const daemon::Save> saves() const { return saves_.all(); }
  // Where its ranks leave the checkpoints that they cannot deliver. Empty if it is not stored.
  std::string unheard_file() const;
  const Roster& roster() const { return roster_; }
  const Gauges& gauges() const { return gauges_; }
  // On rank 0's node, the newest safe checkpoint.
  const std::optional<NamedCheckpoint>& safe_checkpoint() const { return safe_checkpoint_; }
  bool has_other_nodes() const { return roster_.is_part() && row_.local_ranks < row_.world_size; }
  // By the latest vote: whether some ranks could not reach their daemons or read their tensors,
  // whether some took no part in it, and whether some asked to stop.
  bool has_unheard_peers() const { return latest_vote_.unheard + latest_vote_.unchecked > 0; }
  bool votes_in_part() const { return latest_vote_.voters < row_.world_size; }
  bool votes_to_stop() const { return latest_vote_.stops; }
  std::span<const Incident> incidents() const { return engine_->incidents(); }
  std::vector<Measure> measures() const { return engine_->measures(); }
  // Rises whenever an incident has changed.
  uint64_t revision() const { return revision_; }
  // When the incident at this position last changed.
  std::optional<Seconds> changed_at(size_t incident) const;
  // The detail of the last finite step.
  std::optional<Detail> detail() const;
  uint64_t partial_steps() const { return partial_steps_; }
  Seconds last_heard() const { return last_heard_; }
  bool connected() const;
  bool resting() const { return resting_; }
  bool brief() const { return brief_; }
  bool unsaved() const { return row_changed_ || !changed_incidents_.empty(); }
  // Whether the attempt was new to the store when it came to this daemon.
  bool began_here() const { return began_here_; }
  bool was_joined() const { return was_joined_; }  // Whether a rank has joined under this daemon.

 private:
  void Restore(Seconds now);
  void Wake(Seconds now);
  void RenewEngine(std::vector<Incident> incidents);
  void Relearn(const StepRow& row);
  void KeepIfFinite(ClosedStep step);
  bool HasOpenStep() const;
  void LogReadError();
  void ExcuseIfStopped(Rank& rank);
  void EndIfAllLeft();
  void NoteClosed(ClosedStep& step);
  void HearRules(bool ended);
  void NoteUnseen(std::string_view signal) { unseen_changed_ |= row_.AddUnseen(signal); }

  // These are in attempt_line.cc.
  std::optional<ClosedStep> NextStep(Seconds now);
  std::pair<Start, Snapshot> StartAt(const ClosedStep& first) const;
  void Begin(const ClosedStep& first);
  void Inherit(const Snapshot& first, int64_t steps);
  void ReadHeritage();
  std::shared_ptr<Stores> OpenStores();
  const Line& CurrentLine();
  Choice Choose(int64_t limit);
  void NoteCheckpoint(const Rank& rank, Checkpoint checkpoint);

  AttemptRow row_;
  Store& store_;
  Inspector& inspector_;
  const Launch& launch_;
  Heritage& heritage_;
  const Settings& settings_;
  const bool began_here_;
  bool was_joined_ = false;
  bool resting_;
  bool brief_ = false;
  Roster roster_;
  Merger merger_;
  std::optional<Start> start_;  // From its first step on.
  Saves saves_{row_};
  std::vector<std::pair<const Rank*, Checkpoint>> early_checkpoints_;  // They wait for `start_`.
  std::optional<Line> line_;  // Once it has been asked for. Its first link is that of `saves_`.
  std::optional<ClosedStep> held_step_;
  std::shared_ptr<const std::atomic<bool>> has_heritage_;
  Seconds held_until_ = std::numeric_limits<Seconds>::infinity();
  std::optional<NamedCheckpoint> safe_checkpoint_;
  Seconds chosen_at_ = 0;
  Vote latest_vote_;
  Seconds reviewed_at_ = 0;
  bool saved_lately_ = false;  // Since incidents were last given their checkpoints.
  std::unique_ptr<Engine> engine_;
  uint64_t revision_ = 1;

  Gauges gauges_;
  std::optional<StepRow> latest_;
  std::optional<ClosedStep> last_finite_step_;
  std::optional<Detail> detail_;  // What is left of `last_finite_step_` after a rest.
  uint64_t partial_steps_ = 0;
  Seconds last_heard_;
  std::map<size_t, Seconds> changed_at_;

  // What the store lacks. It stays here if a commit fails.
  bool row_stored_;
  bool row_changed_ = false;
  std::set<const Rank*> changed_ranks_;
  std::set<const Rank*> changed_catalogs_;
  std::set<size_t> changed_incidents_;
  bool start_changed_ = false;
  bool unseen_changed_ = false;
  uint64_t thinned_to_ = 0;
  uint64_t bytes_per_record_ = 0;
};

}  // namespace gradwatch::daemon

// Answers the store's questions from what the daemon knows, for as long as the store has stopped.
#include <algorithm>

#include "daemon/live/node.h"
#include "daemon/store/incident_codec.h"
#include "proto/codec.h"

namespace gradwatch::daemon {
namespace {

// An attempt that was never stored gets an id that no stored attempt has.
int64_t IdOf(const Attempt& attempt) {
  const AttemptRow& row = attempt.row();
  return row.id != 0 ? row.id
                     : -1 - static_cast<int64_t>(StableHash(row.job + "\n" + row.name) >> 2);
}

template <class... Values>
Row RowOf(const Values&... values) {
  const auto value = []<class T>(const T& each) -> Row::Value {
    if constexpr (std::is_integral_v<T> || std::is_enum_v<T>) {
      return static_cast<int64_t>(each);
    } else {
      return each;
    }
  };
  return {{value(values)...}};
}

void VisitAttempt(const Attempt& attempt, const StoreSource::Visit& visit) {
  const AttemptRow& a = attempt.row();
  visit(RowOf(IdOf(attempt), a.job, a.name, 0, a.node, a.world_size, a.local_ranks, a.started,
              a.updated, a.next_sequence, a.steps, a.overflow_steps, a.end, a.last_applied,
              a.stride, Writer::kFromMemory));
}

void VisitStart(const Attempt& attempt, const StoreSource::Visit& visit) {
  if (!attempt.start()) return;
  const Start& s = *attempt.start();
  const Descent d = s.descent.value_or(Descent{});
  visit(RowOf(IdOf(attempt), s.first_step, s.numbered, s.step_offset, s.names, s.digest, s.loaded,
              s.launch, s.suspect ? Row::Value(*s.suspect) : Row::Value(), d.job, d.attempt,
              d.at.sequence, d.at.step, d.proven, d.goes_on));
}

}  // namespace

bool Node::AskInMemory(const Question& question, const StoreSource::Arguments& arguments,
                       const StoreSource::Visit& visit) const {
  const std::lock_guard lock(mutex_);
  if (store_->healthy()) return false;
  std::vector<Attempt*> known = Attempts();
  std::ranges::stable_sort(known, {}, [](const Attempt* each) {
    return std::tuple(each->row().id == 0, each->row().id, each->row().started);
  });
  const auto find = [&](int64_t id) {
    return std::ranges::find(known, id, [](const Attempt* each) { return IdOf(*each); });
  };
  const auto stored = [&](const StoreSource::Visit& each) {
    store_->OpenSource()->Ask(question, arguments, each).IgnoreError();
  };
  const auto asked = find(arguments.attempt);
  if (&question == &kAskAttempts) {
    stored([&](const Row& row) {
      const auto live = find(row.Integer(0));
      if (live == known.end()) return visit(row);
      VisitAttempt(**live, visit);
      known.erase(live);
    });
    for (const Attempt* const each : known) VisitAttempt(*each, visit);
  } else if (&question == &kAskStarts) {
    stored(visit);
    for (const Attempt* const each : known) VisitStart(*each, visit);
  } else if (&question == &kAskOwners) {
    stored(visit);
    for (const Attempt* const each : known) visit(RowOf(IdOf(*each), each->row().owner));
  } else if (&question == &kAskUnseen) {
    stored(visit);
    for (const Attempt* const each : known) {
      for (const std::string& signal : each->row().unseen) visit(RowOf(IdOf(*each), signal));
    }
  } else if (&question == &kAskRanks && asked != known.end() && arguments.limit != 0) {
    for (const auto& [number, rank] : (*asked)->roster().ranks()) {
      visit(RowOf(number, rank.host, rank.device, rank.next_sequence, rank.dropped, EndOf(rank)));
    }
  } else if (&question == &kAskIncidents && asked != known.end()) {
    for (const Incident& each : (*asked)->incidents()) visit(RowOf(EncodeIncident(each)));
  } else if (&question == &kAskSaves && asked != known.end()) {
    for (const Save& each : (*asked)->saves()) visit(RowOf(EncodeCheckpoint(each)));
  } else {
    stored(visit);
  }
  return true;
}

}  // namespace gradwatch::daemon

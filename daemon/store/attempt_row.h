#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

#include "daemon/incidents/verdict.h"
#include "daemon/store/row.h"
#include "proto/records.h"

namespace gradwatch::daemon {

// What a reader knows of the daemon that writes a store. Daemons serve these numbers.
enum class Writer : uint8_t {
  kStoring,
  kGone,
  kStopped,     // The daemon runs, and cannot write.
  kFromMemory,  // Like kStopped, but that daemon itself answers, from memory.
};

// A row of the attempts table; schema.cc describes it.
struct AttemptRow {
  int64_t id = 0;
  std::string job;
  std::string name;
  int64_t key_hash = 0;
  std::string node;
  uint32_t world_size = 1;
  uint32_t local_ranks = 1;
  double started = 0;
  double updated = 0;
  uint64_t next_sequence = 0;
  uint64_t steps = 0;
  uint64_t overflow_steps = 0;
  End end = End::kNotYet;
  Applied last_applied = Applied::kUnknown;
  uint64_t stride = 1;
  Writer writer = Writer::kStoring;  // This is not stored.
  std::string owner;  // From the owners table. Empty if the ranks are of an older release.
  std::vector<std::string> unseen;  // From the table of that name. Each is "what: why".

  // A daemon renews `updated` this often, for as long as a rank is connected.
  static constexpr double kRenewedEvery = 30;
  // Two nodes that both run were last heard at most this far apart, also in the archive.
  static constexpr double kHeardTogether = 2.5 * kRenewedEvery;

  // In a row of kAskAttempts.
  static constexpr size_t kEndColumn = 12;
  static constexpr size_t kWriterColumn = 15;

  bool ended() const { return end != End::kNotYet; }

  // An owner that is not known may be anyone.
  bool MayBelongTo(const std::string& user) const {
    return owner.empty() || user.empty() || owner == user;
  }
  bool HasJobOf(const AttemptRow& other) const {
    return job == other.job && MayBelongTo(other.owner);
  }

  // Whether the attempt may have gone on, or ended, without this row knowing.
  bool unheard() const;

  // Returns whether the signal is new. The first reason stands.
  bool AddUnseen(std::string_view signal);

  static AttemptRow From(const Row& row);
};

Verdict VerdictOf(const AttemptRow& attempt, std::span<const Incident> incidents);

// Why the verdict may be out of date, or nothing.
std::string WhyUnheard(const AttemptRow& attempt, std::span<const Incident> incidents);

}  // namespace gradwatch::daemon

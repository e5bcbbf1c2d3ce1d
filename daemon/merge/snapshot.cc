#include "daemon/merge/snapshot.h"

#include <algorithm>
#include <cfloat>
#include <tuple>

#include "absl/strings/str_cat.h"

namespace gradwatch::daemon {
namespace {

using Piece = Snapshot::Tensor;

float Narrowed(double value) {
  return static_cast<float>(std::clamp<double>(value, -FLT_MAX, FLT_MAX));
}

void Append(Piece& tensor, const Piece& piece) {
  tensor.fingerprint += piece.fingerprint * fingerprint::Power(tensor.count);
  tensor.count += piece.count;
  tensor.flags |= piece.flags;
  tensor.min = std::min(tensor.min, piece.min);
  tensor.max = std::max(tensor.max, piece.max);
  tensor.abs_min = std::min(tensor.abs_min, piece.abs_min);
}

// Where shards are not runs of the tensor, its fingerprint depends on how it was cut.
bool AreEqual(const Piece& a, const Piece& b) {
  if (a.fingerprint == b.fingerprint) return true;
  return (a.Has(Piece::kScattered) || b.Has(Piece::kScattered)) &&
         std::tie(a.min, a.max, a.abs_min) == std::tie(b.min, b.max, b.abs_min);
}

bool IsBlank(const Piece& tensor) { return tensor.min == 0 && tensor.max == 0; }

}  // namespace

Snapshot Snapshot::Of(const Rank& rank, const StepRecord& record) {
  Snapshot snapshot{.rates = record.rates, .ranks = 1, .state_read = record.state_read};
  if (record.updated) return snapshot;
  for (const auto* rows : {&record.observations, &record.weights}) {
    for (const Observation& seen : *rows) {
      const TensorInfo& info = rank.catalog[seen.tensor];
      const Summary& s = seen.summary;
      if ((info.kind != Kind::kParam && info.kind != Kind::kOptimizerState) || s.count == 0)
        continue;
      const uint32_t flags = (info.kind == Kind::kParam ? 0U : Tensor::kState) |
                             (info.scattered ? Tensor::kScattered : 0U) |
                             (s.nonfinite() > 0 ? Tensor::kNonFinite : 0U);
      snapshot.tensors.push_back({s.count, rank.places[seen.tensor].name_hash, info.owner,
                                  s.fingerprint, flags, Narrowed(s.min), Narrowed(s.max),
                                  Narrowed(s.abs_min)});
    }
  }
  return snapshot;
}

Snapshot Snapshot::Of(const ClosedStep& step) {
  std::vector<Snapshot> parts;
  parts.reserve(step.ranks.size());
  for (const auto& [rank, record] : step.ranks) parts.push_back(Of(*rank, record));
  return Join(parts);
}

Snapshot Snapshot::Join(std::span<const Snapshot> parts) {
  Snapshot joined;
  std::vector<Tensor> pieces;
  for (const Snapshot& part : parts) {
    pieces.insert(pieces.end(), part.tensors.begin(), part.tensors.end());
    if (joined.rates.empty()) joined.rates = part.rates;
    joined.ranks += part.ranks;
    joined.state_read |= part.state_read;
  }
  const auto place = [](const Tensor& piece) { return std::pair(piece.name, piece.owner); };
  std::ranges::stable_sort(pieces, {}, place);
  const auto are_copies = [&](const Tensor& a, const Tensor& b) { return place(a) == place(b); };
  pieces.erase(std::unique(pieces.begin(), pieces.end(), are_copies), pieces.end());
  for (const Tensor& piece : pieces) {
    if (joined.tensors.empty() || joined.tensors.back().name != piece.name) {
      joined.tensors.push_back(piece);
    } else {
      Append(joined.tensors.back(), piece);
    }
  }
  return joined;
}

uint64_t Snapshot::Digest() const {
  uint64_t digest = 0;
  for (const Tensor& each : tensors) {
    if (each.Has(Tensor::kState)) continue;
    digest =
        StableHash(absl::StrCat(digest, " ", each.name, " ", each.count, " ", each.fingerprint));
  }
  return digest;
}

uint64_t Snapshot::HashOfNames() const {
  uint64_t hash = 0;
  for (const Tensor& each : tensors) {
    if (!each.Has(Tensor::kState)) hash = StableHash(absl::StrCat(hash, " ", each.name));
  }
  return hash;
}

bool Snapshot::nonfinite() const {
  return std::ranges::any_of(tensors, [](const Tensor& each) {
    return each.Has(Tensor::kNonFinite) && !each.Has(Tensor::kState);
  });
}

Change Change::Between(const Snapshot& then, const Snapshot& now, bool whole) {
  Change change;
  size_t states = 0;
  size_t lost = 0;
  size_t equal_states = 0;
  size_t other_states = 0;
  for (const Piece& old : then.tensors) {
    const auto found = std::ranges::lower_bound(now.tensors, old.name, {}, &Piece::name);
    const bool present = found != now.tensors.end() && found->name == old.name;
    const bool comparable =
        present && found->count == old.count && (whole || found->owner == old.owner);
    if (!old.Has(Piece::kState)) {
      change.compared += comparable ? 1 : 0;
      if (comparable && !AreEqual(old, *found)) change.differing.push_back(old.name);
    } else if (!IsBlank(old)) {
      ++states;
      if (!present || IsBlank(*found)) {
        ++lost;
      } else if (comparable) {
        ++(AreEqual(old, *found) ? equal_states : other_states);
      }
    }
  }
  const auto weights = static_cast<size_t>(
      std::ranges::count_if(now.tensors, [](auto& each) { return !each.Has(Piece::kState); }));
  if (!change.differing.empty()) {
    change.weights = Match::kDiffers;
  } else if (weights > 0 && change.compared == weights) {
    change.weights = Match::kSame;
  }
  // With no rates, the Watch has no optimizer to read.
  if (states == 0 || !now.state_read || now.rates.empty()) return change;
  // A part of the job may have been given other shares of the state than before.
  change.state = lost == states || (whole && lost > 0) ? Match::kLost
                 : other_states > 0                    ? Match::kDiffers
                 : equal_states > 0                    ? Match::kSame
                                                       : Match::kUnknown;
  return change;
}

}  // namespace gradwatch::daemon

#include <algorithm>
#include <array>
#include <cfloat>
#include <cmath>

#include "absl/strings/str_cat.h"
#include "base/enums.h"
#include "base/status.h"
#include "base/text.h"
#include "gradwatch/v1/ingest.pb.h"
#include "proto/codec.h"

namespace gradwatch {
namespace {

constexpr std::array kValues = {&Summary::mean, &Summary::abs_mean, &Summary::std,
                                &Summary::min,  &Summary::max,      &Summary::abs_min};
constexpr int kValuesPerRow = kValues.size();
constexpr int kNonFiniteFields = 5;
constexpr uint8_t kScaledBit = 0x80;

// Far above real use, and low enough that sums over all ranks, tensors and steps cannot overflow.
constexpr uint64_t kMaxCount = uint64_t{1} << 44;

absl::Status Malformed(const std::string& what) {
  return absl::InvalidArgumentError(absl::StrCat("malformed step: ", what));
}

bool NeedsDoubles(const Observation& observation) {
  return observation.dtype == DType::kFloat64 ||
         std::any_of(kValues.begin(), kValues.end(), [&](auto field) {
           const double magnitude = std::fabs(observation.summary.*field);
           return magnitude > FLT_MAX || (magnitude != 0 && magnitude < FLT_MIN);
         });
}

void EncodeSummaries(std::span<const Observation> observations, v1::Summaries& out) {
  for (const Observation& observation : observations) {
    const Summary& summary = observation.summary;
    const int row = out.tensor_size();
    out.add_tensor(observation.tensor);
    out.mutable_format()->push_back(static_cast<char>(static_cast<uint8_t>(observation.dtype) |
                                                      (observation.scaled ? kScaledBit : 0)));
    out.add_count(summary.count);
    out.add_zeros(summary.zeros);
    out.add_near_zero(summary.near_zero);
    out.add_underflow(summary.underflow);
    out.add_abs_argmin(summary.abs_argmin + 1);
    out.add_abs_argmax(summary.abs_argmax + 1);
    out.add_fingerprint(summary.fingerprint);
    if (NeedsDoubles(observation)) {
      out.add_wide_rows(row);
      for (const auto field : kValues) out.add_wide_values(summary.*field);
    } else {
      for (const auto field : kValues) out.add_values(static_cast<float>(summary.*field));
    }
    if (summary.nonfinite() > 0) {
      for (const int64_t field : {int64_t{row}, summary.nan, summary.pos_inf, summary.neg_inf,
                                  summary.first_nonfinite + 1}) {
        out.add_nonfinite(field);
      }
    }
  }
}

bool ColumnsAgree(const v1::Summaries& in) {
  const int rows = in.tensor_size();
  const std::array sizes = {static_cast<int>(in.format().size()),
                            in.count_size(),
                            in.zeros_size(),
                            in.near_zero_size(),
                            in.underflow_size(),
                            in.abs_argmin_size(),
                            in.abs_argmax_size(),
                            in.fingerprint_size()};
  return std::all_of(sizes.begin(), sizes.end(), [&](int size) { return size == rows; }) &&
         in.wide_values_size() == in.wide_rows_size() * kValuesPerRow &&
         in.values_size() == (rows - in.wide_rows_size()) * kValuesPerRow &&
         in.nonfinite_size() % kNonFiniteFields == 0;
}

absl::Status DecodeNonFinite(const v1::Summaries& in, std::vector<Observation>& out) {
  for (int i = 0; i < in.nonfinite_size(); i += kNonFiniteFields) {
    const uint64_t* fields = in.nonfinite().data() + i;
    if (fields[0] >= out.size()) return Malformed("non-finite counts for a row that is not there");
    Summary& summary = out[fields[0]].summary;
    const auto count = static_cast<uint64_t>(summary.count);
    if (std::max({fields[1], fields[2], fields[3], fields[4]}) > count ||
        fields[1] + fields[2] + fields[3] > count) {
      return Malformed("more non-finite elements than elements");
    }
    summary.nan = static_cast<int64_t>(fields[1]);
    summary.pos_inf = static_cast<int64_t>(fields[2]);
    summary.neg_inf = static_cast<int64_t>(fields[3]);
    summary.first_nonfinite = static_cast<int64_t>(fields[4]) - 1;
  }
  return absl::OkStatus();
}

absl::Status DecodeSummaries(const v1::Summaries& in, size_t tensors,
                             std::vector<Observation>& out) {
  if (static_cast<size_t>(in.tensor_size()) > tensors) return Malformed("more rows than tensors");
  if (!ColumnsAgree(in)) return Malformed("its columns differ in length");
  out.reserve(in.tensor_size());
  int wide = 0;
  for (int row = 0; row < in.tensor_size(); ++row) {
    Observation& observation = out.emplace_back();
    observation.tensor = in.tensor(row);
    if (observation.tensor >= tensors) return Malformed("a tensor that is not in the catalog");
    const auto format = static_cast<uint8_t>(in.format()[row]);
    observation.dtype = KnownOrFirst<DType>(format & ~kScaledBit, std::size(kDTypeNames));
    observation.known_dtype = size_t(format & ~kScaledBit) < std::size(kDTypeNames);
    observation.scaled = (format & kScaledBit) != 0;

    if (in.count(row) > kMaxCount ||
        std::max({in.zeros(row), in.near_zero(row), in.underflow(row), in.abs_argmin(row),
                  in.abs_argmax(row)}) > in.count(row)) {
      return Malformed("a count or an index beyond the tensor's size");
    }
    Summary& summary = observation.summary;
    summary.count = static_cast<int64_t>(in.count(row));
    summary.zeros = static_cast<int64_t>(in.zeros(row));
    summary.near_zero = static_cast<int64_t>(in.near_zero(row));
    summary.underflow = static_cast<int64_t>(in.underflow(row));
    summary.abs_argmin = static_cast<int64_t>(in.abs_argmin(row)) - 1;
    summary.abs_argmax = static_cast<int64_t>(in.abs_argmax(row)) - 1;
    summary.fingerprint = in.fingerprint(row);

    const bool is_wide = wide < in.wide_rows_size() && in.wide_rows(wide) == uint32_t(row);
    const int first = (is_wide ? wide++ : row - wide) * kValuesPerRow;
    if (!is_wide && first >= in.values_size()) return Malformed("its wide rows are out of order");
    for (int i = 0; i < kValuesPerRow; ++i) {
      const double value = is_wide ? in.wide_values(first + i) : in.values(first + i);
      if (!std::isfinite(value)) return Malformed("a statistic that is not finite");
      summary.*kValues[i] = value;
    }
  }
  return DecodeNonFinite(in, out);
}

void EncodeVote(const Vote& vote, v1::Vote& out) {
  out.set_voters(vote.voters);
  out.set_bad_gradient(vote.bad_gradient);
  out.set_bad_loss(vote.bad_loss);
  out.set_holds_origin(vote.holds_origin);
  out.set_unmeasured(vote.unmeasured);
  out.set_unchecked(vote.unchecked);
  out.set_unheard(vote.unheard);
  out.set_stops(vote.stops);
  if (vote.origin_rank) out.set_origin_rank(*vote.origin_rank);
  if (vote.grad_norm) out.set_grad_norm(*vote.grad_norm);
  if (vote.loss) out.set_loss(*vote.loss);
  out.set_data_parallel_mismatch(vote.data_parallel_mismatch);
  out.set_other_copies_mismatch(vote.other_copies_mismatch);
}

template <class T>
std::optional<T> If(bool present, T value) {
  return present ? std::optional(value) : std::nullopt;
}

Vote DecodeVote(const v1::Vote& in) {
  return {.voters = in.voters(),
          .bad_gradient = in.bad_gradient(),
          .bad_loss = in.bad_loss(),
          .holds_origin = in.holds_origin(),
          .unmeasured = in.unmeasured(),
          .grad_norm = If(in.has_grad_norm(), in.grad_norm()),
          .loss = If(in.has_loss(), in.loss()),
          .data_parallel_mismatch = in.data_parallel_mismatch(),
          .other_copies_mismatch = in.other_copies_mismatch(),
          .unchecked = in.unchecked(),
          .unheard = in.unheard(),
          .origin_rank = If(in.has_origin_rank(), in.origin_rank()),
          .stops = in.stops()};
}

void EncodeOrigin(const RankOrigin& origin, v1::Origin& out) {
  out.set_evidence(static_cast<v1::Evidence>(origin.basis));
  out.set_phase(static_cast<v1::Phase>(origin.phase));
  out.set_tensor(origin.tensor);
  out.set_order(origin.order);
  out.set_nan(origin.nan);
  out.set_inf(origin.inf);
  if (origin.batch.micro_batch) out.set_micro_batch(*origin.batch.micro_batch);
  out.set_micro_batches(origin.batch.micro_batches);
  if (origin.batch.sample) out.set_sample(*origin.batch.sample);
  out.set_notes(origin.batch.notes);
  out.set_or_beside(origin.or_beside);
}

std::string NotesFrom(const std::string& text) {
  return Printable(std::string_view(text).substr(0, kMaxNoteBytes));
}

RankOrigin DecodeOrigin(const v1::Origin& in) {
  return {.basis = KnownOrFirst<Basis>(in.evidence(), v1::Evidence_ARRAYSIZE),
          .phase = KnownOrFirst<Phase>(in.phase(), v1::Phase_ARRAYSIZE),
          .tensor = Printable(Shortened(in.tensor())),
          .order = in.order(),
          .nan = std::min(in.nan(), kMaxCount),
          .inf = std::min(in.inf(), kMaxCount),
          .batch = {If(in.has_micro_batch(), in.micro_batch()), in.micro_batches(),
                    If(in.has_sample(), in.sample()), NotesFrom(in.notes())},
          .or_beside = in.or_beside()};
}

void EncodeOptimizing(const StepRecord& record, v1::Step& out) {
  for (const auto& [tensor, sums] : record.updates) {
    v1::Update& update = *out.add_updates();
    update.set_tensor(tensor);
    update.set_count(sums.count);
    update.set_update(sums.update);
    update.set_change(sums.change);
    update.set_surprise(sums.surprise);
    update.set_weight(sums.weight);
  }
  if (!record.obstacles) return;
  const auto& [no_optimizer, zero_rate, indirect] = *record.obstacles;
  v1::Obstacles& obstacles = *out.mutable_obstacles();
  obstacles.mutable_no_optimizer()->Add(no_optimizer.begin(), no_optimizer.end());
  obstacles.mutable_zero_rate()->Add(zero_rate.begin(), zero_rate.end());
  obstacles.mutable_indirect()->Add(indirect.begin(), indirect.end());
}

void EncodeAsides(const StepRecord& record, v1::Step& out) {
  if (const std::optional<Outlier>& outlier = record.outlier) {
    v1::Outlier& to = *out.mutable_outlier();
    const auto narrowed = [](double x) { return static_cast<float>(std::min<double>(x, FLT_MAX)); };
    to.set_level(narrowed(outlier->level));
    to.set_jump(narrowed(outlier->jump));
    to.set_tensor(outlier->tensor);
    to.set_row(narrowed(outlier->row));
    to.set_others(outlier->others);
    to.set_in_batch(outlier->in_batch);
    to.set_forward(outlier->forward);
    EncodeOrigin({.batch = outlier->batch}, *to.mutable_place());
    for (const auto& [text, share] : outlier->rare_notes) {
      v1::RareNote& note = *to.add_rare_notes();
      note.set_text(text);
      note.set_share(narrowed(share));
    }
  }
  if (const std::optional<Audit>& audit = record.audit) {
    v1::Audit& to = *out.mutable_audit();
    to.set_layers(audit->layers);
    to.set_covered(audit->covered);
    to.set_left_out(audit->left_out);
    to.set_differing(audit->differing);
    to.set_learning(audit->learning);
  }
  for (const auto& [name, value, earlier] : record.scalars) {
    v1::Scalar& to = *out.add_scalars();
    to.set_name(name);
    to.set_value(value);
    to.set_earlier(earlier);
  }
  if (record.batch) {
    out.mutable_batch()->set_fingerprint(record.batch->fingerprint);
    out.mutable_batch()->set_group(record.batch->group);
    out.mutable_batch()->set_ranks(record.batch->ranks);
  }
  if (record.evaluation) EncodeOrigin(*record.evaluation, *out.mutable_evaluation());
}

Outlier DecodeOutlier(const v1::Outlier& in) {
  const auto finite = [](float x) { return std::isfinite(x) ? x : 0.0; };
  Outlier outlier{finite(in.level()), finite(in.jump()), Printable(Shortened(in.tensor())),
                  finite(in.row()),   in.others(),       DecodeOrigin(in.place()).batch};
  outlier.in_batch = in.in_batch();
  outlier.forward = in.forward();
  for (int i = 0; i < std::min<int>(in.rare_notes_size(), kMaxRareNotes); ++i) {
    const v1::RareNote& note = in.rare_notes(i);
    outlier.rare_notes.push_back({NotesFrom(note.text()), finite(note.share())});
  }
  return outlier;
}

absl::Status DecodeAsides(const v1::Step& in, StepRecord& record) {
  if (in.has_outlier()) record.outlier = DecodeOutlier(in.outlier());
  if (const v1::Audit& audit = in.audit(); in.has_audit()) {
    record.audit = {audit.layers(), std::min(audit.covered(), audit.layers()),
                    Printable(Shortened(audit.left_out())), Printable(Shortened(audit.differing())),
                    audit.learning()};
  }
  if (const v1::BatchMark& mark = in.batch(); in.has_batch()) {
    record.batch = {mark.fingerprint(), mark.group(), mark.ranks()};
  }
  if (in.has_evaluation()) record.evaluation = DecodeOrigin(in.evaluation());
  if (static_cast<size_t>(in.scalars_size()) > 2 * kMaxScalars)
    return Malformed("too many scalars");
  for (const v1::Scalar& each : in.scalars()) {
    record.scalars.push_back({Printable(Shortened(each.name())), each.value(), each.earlier()});
  }
  return absl::OkStatus();
}

bool InCatalog(const std::vector<uint32_t>& ids, size_t tensors) {
  return ids.size() <= tensors &&
         std::all_of(ids.begin(), ids.end(), [&](uint32_t id) { return id < tensors; });
}

absl::Status DecodeOptimizing(const v1::Step& in, size_t tensors, StepRecord& record) {
  if (static_cast<size_t>(in.updates_size()) > tensors) return Malformed("too many updates");
  for (const v1::Update& update : in.updates()) {
    if (update.tensor() >= tensors || update.count() > kMaxCount) {
      return Malformed("an update that is out of range");
    }
    record.updates.push_back({update.tensor(),
                              {static_cast<int64_t>(update.count()), update.update(),
                               update.change(), update.surprise(), update.weight()}});
  }
  if (!in.has_obstacles()) return absl::OkStatus();
  const v1::Obstacles& ids = in.obstacles();
  const auto& [no_optimizer, zero_rate, indirect] =
      record.obstacles.emplace(Obstacles{{ids.no_optimizer().begin(), ids.no_optimizer().end()},
                                         {ids.zero_rate().begin(), ids.zero_rate().end()},
                                         {ids.indirect().begin(), ids.indirect().end()}});
  return InCatalog(no_optimizer, tensors) && InCatalog(zero_rate, tensors) &&
                 InCatalog(indirect, tensors)
             ? absl::OkStatus()
             : Malformed("an obstacle to a tensor that is not in the catalog");
}

}  // namespace

std::string EncodeStep(const StepRecord& record) {
  v1::Step out;
  out.set_sequence(record.sequence);
  out.set_step(record.step);
  out.set_relative(record.relative);
  out.set_time(record.time);
  if (record.vote) EncodeVote(*record.vote, *out.mutable_vote());
  if (record.loss_scale) out.set_loss_scale(*record.loss_scale);
  if (record.learning_rate) out.set_learning_rate(*record.learning_rate);
  out.set_guarded(record.guarded);
  out.set_previous_applied(static_cast<v1::Applied>(record.previous_applied));
  EncodeSummaries(record.observations, *out.mutable_summaries());
  out.mutable_absent()->Add(record.absent.begin(), record.absent.end());
  if (record.origin) EncodeOrigin(*record.origin, *out.mutable_origin());
  out.set_lost_observations(record.lost_observations);
  out.set_abandoned(record.abandoned);
  out.set_objective(static_cast<v1::Objective>(record.objective));
  out.set_notes(record.notes);
  out.set_random(record.random);
  if (!record.weights.empty()) EncodeSummaries(record.weights, *out.mutable_weights());
  out.mutable_rates()->Add(record.rates.begin(), record.rates.end());
  out.set_state_read(record.state_read);
  out.set_updated(record.updated);
  out.set_after_save(record.after_save);
  out.set_resumed_from(record.resumed_from);
  out.set_apart(record.apart);
  EncodeOptimizing(record, out);
  EncodeAsides(record, out);
  for (const ExponentCounts& histogram : record.histograms) {
    v1::Histogram& encoded = *out.add_histograms();
    encoded.set_tensor(histogram.tensor);
    encoded.set_first_exponent(histogram.first_exponent);
    encoded.mutable_counts()->Add(histogram.counts.begin(), histogram.counts.end());
  }
  return out.SerializeAsString();
}

absl::StatusOr<StepRecord> DecodeStep(std::string_view bytes, size_t tensors) {
  v1::Step in;
  if (!in.ParseFromArray(bytes.data(), static_cast<int>(bytes.size()))) {
    return Malformed("it is not a gradwatch.v1.Step");
  }
  constexpr auto kMaxStep = static_cast<int64_t>(kMaxSequence);
  if (in.sequence() > kMaxSequence || in.step() > kMaxStep || in.step() < -kMaxStep) {
    return Malformed("a step number beyond 2^53");
  }
  if (!std::isfinite(in.time())) return Malformed("its time is not finite");
  StepRecord record{
      .sequence = in.sequence(),
      .step = in.step(),
      .relative = in.relative(),
      .time = in.time(),
      .loss_scale = If(in.has_loss_scale(), in.loss_scale()),
      .learning_rate = If(in.has_learning_rate(), in.learning_rate()),
      .guarded = in.guarded(),
      .previous_applied = KnownOrFirst<Applied>(in.previous_applied(), v1::Applied_ARRAYSIZE),
      .absent = {in.absent().begin(), in.absent().end()},
      .lost_observations = in.lost_observations(),
      .abandoned = in.abandoned(),
      .objective = KnownOrFirst<Objective>(in.objective(), v1::Objective_ARRAYSIZE),
      .notes = NotesFrom(in.notes()),
      .random = in.random(),
      .rates = {in.rates().begin(), in.rates().end()},
      .state_read = in.state_read(),
      .updated = in.updated(),
      .after_save = in.after_save(),
      .resumed_from = in.resumed_from().substr(0, kMaxPathBytes),
      .apart = in.apart()};
  if (record.rates.size() > kMaxRates) return Malformed("too many rates");
  if (in.has_vote()) record.vote = DecodeVote(in.vote());
  if (in.has_origin()) record.origin = DecodeOrigin(in.origin());
  if (!InCatalog(record.absent, tensors)) {
    return Malformed("an absent tensor that is not in the catalog");
  }
  if (static_cast<size_t>(in.histograms_size()) > tensors) return Malformed("too many histograms");
  for (const v1::Histogram& histogram : in.histograms()) {
    constexpr int kWidest = 1100;  // Beyond the exponents of a double.
    if (histogram.tensor() >= tensors || histogram.counts_size() > 2 * kWidest ||
        histogram.first_exponent() < -kWidest || histogram.first_exponent() > kWidest) {
      return Malformed("a histogram that is out of range");
    }
    record.histograms.push_back({histogram.tensor(),
                                 histogram.first_exponent(),
                                 {histogram.counts().begin(), histogram.counts().end()}});
  }
  GW_RETURN_IF_ERROR(DecodeOptimizing(in, tensors, record));
  GW_RETURN_IF_ERROR(DecodeAsides(in, record));
  GW_RETURN_IF_ERROR(DecodeSummaries(in.weights(), tensors, record.weights));
  GW_RETURN_IF_ERROR(DecodeSummaries(in.summaries(), tensors, record.observations));
  return record;
}

}  // namespace gradwatch

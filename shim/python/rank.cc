#include "shim/python/rank.h"

#include <nanobind/stl/string.h>

#include <algorithm>
#include <functional>

#include "absl/strings/str_cat.h"
#include "base/text.h"
#include "kernels/cpu/backend.h"
#include "kernels/cuda/cuda.h"

namespace gradwatch::python {
namespace {

// Below this many elements, giving up the GIL costs more than it frees.
constexpr int64_t kReleaseGilAbove = 1 << 16;

// The most reasons for not observing a tensor. Each reason gets one line in the log.
constexpr size_t kMaxReasons = 8;

}  // namespace

void TensorRank::Open(shim::Collector::Options options, int device, DType narrow, nb::handle host) {
  reader_ = std::make_unique<TensorReader>(device, host.attr("plain"), host.attr("exchange"));
  narrow_ = narrow;
  device_ = device;
  number_ = options.hello.rank;
  stream_ = host.attr("stream");
  why_unreadable_ = host.attr("why_unreadable");
  warn_ = host.attr("warn");
  fail_ = host.attr("fail");
  const int threads = options.threads;
  if (device < 0) {
    Rank::Open(cpu::MakeBackend(threads), std::move(options), nullptr);
  } else {
    Rank::Open(Unwrap(cuda::MakeBackend(device)), std::move(options),
               std::bind_front(cuda::Summarize, device));
  }
  on = true;
}

uint32_t TensorRank::IdOf(Kind kind, const std::string& name, std::optional<Placement> placement,
                          bool frozen, bool dense) {
  auto key = std::tuple(kind, name, placement, frozen);
  if (const auto known = ids_.find(key); known != ids_.end()) return known->second;
  const auto [owner, copies, data_parallel, scattered, gradients_differ, weights_differ] =
      placement.value_or(Placement{number_, 1, false, false, false, false});
  const bool may_differ = kind == Kind::kParam ? weights_differ : gradients_differ;
  const uint32_t id = Unwrap(collector()->Register(
      {name, kind, owner, copies, data_parallel, scattered, may_differ, dense, frozen}));
  if (id != shim::kShed) ids_.emplace(std::move(key), id);
  return id;
}

void TensorRank::Observe(uint32_t id, nb::handle tensor, nb::handle scale, shim::Tag tag,
                         bool after_code) {
  if (tensor.is_none()) return;
  IfOn([&] {
    std::vector<nb::object> temporaries;
    const auto found = reader_->Read(tensor, temporaries);
    if (tag == shim::Tag::kEvaluation && (!found || found->offloaded)) return;
    if (!found) return NoteUnreadable(id, tensor);
    Item item = ItemOf(id, *found, reader_->ReadScale(scale, found->offloaded));
    item.leading = names_rows ? found->leading : 0;
    item.after_code = after_code;
    item.tag = tag;
    if (tag == shim::Tag::kNone && item.leading > 0 && (id == by_sample[0] || id == by_sample[1])) {
      item.samples = SamplesOf(*found);
    }
    ObserveItems({&item, 1}, CurrentStream());
  });
}

// A model may fold the positions into the first dimension.
Samples TensorRank::SamplesOf(const TensorReader::Found& found) const {
  const bool folded = found.dims == 2 && token_rows > 0 && found.leading % token_rows == 0;
  return Samples::Of(found.reading.view.count, folded ? token_rows : found.leading, found.features,
                     found.dims >= 4);
}

void TensorRank::ObserveEvaluation(uint32_t id, nb::handle tensor) {
  collector()->CountEvaluation();
  if (!reader_->IsPlain(tensor)) return;
  if (evaluations_left_ == 0) {
    if (std::exchange(has_skipped_evaluations_, true)) return;
    return collector()->NoteUnseen("NaNs in some evaluation passes: there are too many to read");
  }
  --evaluations_left_;
  Observe(id, tensor, nb::none(), shim::Tag::kEvaluation);
}

void TensorRank::ObserveScalar(uint32_t id, nb::handle tensor, bool earlier) {
  if (!on) return;
  if (!collector()->HasVoted()) {
    Observe(id, tensor, nb::none(), earlier ? shim::Tag::kEarlier : shim::Tag::kNone);
  } else if (late_scalars_.size() < kMaxScalars) {
    late_scalars_.emplace_back(id, nb::borrow(tensor));
  }
}

bool TensorRank::ObserveMany(const std::vector<uint32_t>& ids, const nb::list& tensors,
                             nb::handle scale, std::optional<uintptr_t> stream) {
  bool whole = false;
  IfOn([&] {
    std::vector<Item> items;
    std::vector<nb::object> held;
    const bool readable = Collect(ids, tensors, scale, items, held).empty();
    ObserveItems(items, stream ? *stream : CurrentStream());
    whole = readable && std::ranges::count(ids, shim::kShed) == 0;
  });
  return whole;
}

std::vector<size_t> TensorRank::ObserveUpdates(const nb::list& updates) {
  std::vector<size_t> left_out;
  IfOn([&] {
    std::vector<shim::Collector::UpdateItem> items;
    for (size_t i = 0; i < updates.size(); ++i) {
      const auto item = UpdateOf(updates[i]);
      if (!item) left_out.push_back(i);
      if (item && item->reading.count > 0) items.push_back(*item);
    }
    void* const stream = Pointer<void>(CurrentStream());
    const nb::gil_scoped_release unlocked;
    Check(collector()->ObserveUpdates(items, stream));
  });
  return left_out;
}

std::vector<size_t> TensorRank::Stage(const std::vector<uint32_t>& ids, const nb::list& tensors,
                                      nb::handle scales, const std::vector<bool>& quiet) {
  std::vector<size_t> left_out;
  IfOn([&] {
    size_t next = staged_.size();
    left_out = Collect(ids, tensors, scales, staged_, held_);
    for (size_t i = 0; i < std::min(quiet.size(), ids.size()); ++i) {
      if (!std::ranges::binary_search(left_out, i)) staged_[next++].quiet = quiet[i];
    }
  });
  return left_out;
}

void TensorRank::Skip(uint32_t id, const std::string& reason) {
  collector()->CountLost(1);
  if (id == shim::kShed || reasons_.size() == kMaxReasons || !reasons_.insert(reason).second)
    return;
  const auto known = std::ranges::find_if(ids_, [&](auto& each) { return each.second == id; });
  if (known == ids_.end()) return;
  warn_(Printable(absl::StrCat(
      "rank ", number_, ": the ", std::string(NameOf(std::get<Kind>(known->first))), " \"",
      std::get<std::string>(known->first), "\" is not observed, because ", reason,
      ". Other such tensors are left out too; gradwatch_observations_lost counts them.")));
}

void TensorRank::NoteUnreadable(uint32_t id, nb::handle tensor) {
  const nb::object reason = why_unreadable_(tensor);
  if (!reason.is_none()) Skip(id, nb::cast<std::string>(reason));
}

int64_t TensorRank::Room() {
  return int64_t{kMaxRows} - static_cast<int64_t>(collector()->Rows() + staged_.size());
}

template <class Action>
void TensorRank::WithStaged(Action action) {
  const std::vector<nb::object> held = std::exchange(held_, {});
  void* const stream = Pointer<void>(CurrentStream());
  const nb::gil_scoped_release unlocked;
  const absl::Status status = action(stream);
  staged_.clear();
  Check(status);
}

void TensorRank::Cast(uintptr_t ballot) {
  IfOn([&] {
    WithStaged([&](Stream on) { return collector()->Vote(staged_, Pointer<double>(ballot), on); });
  });
}

nb::dict TensorRank::ReadGradients() {
  nb::dict sums;
  IfOn([&] {
    auto summaries = [&, stream = CurrentStream()] {
      const nb::gil_scoped_release unlocked;
      return collector()->ReadGradients(Pointer<void>(stream));
    }();
    for (const auto& [id, s] : Unwrap(std::move(summaries))) {
      const auto count = static_cast<double>(s.count);
      sums[nb::int_(id)] = nb::make_tuple(count, s.near_zero, s.mean * count, s.norm() * s.norm());
    }
  });
  return sums;
}

void TensorRank::Finish(shim::StepFacts facts, uintptr_t tally, nb::handle scale) {
  IfOn([&] {
    const Scale loss_scale = reader_->ReadScale(scale);
    facts.names_rows = names_rows;
    WithStaged([&](Stream stream) {
      return Rank::Finish(std::move(facts), staged_, Pointer<double>(tally), loss_scale, stream);
    });
  });
  evaluations_left_ = std::min(evaluations_left_ + kEvaluationsEarned, kMostEvaluations);
  for (const auto& [id, tensor] : std::exchange(late_scalars_, {})) ObserveScalar(id, tensor, true);
}

void TensorRank::DeclareCheckpoint(const std::string& path, const std::vector<uint32_t>& ids,
                                   const nb::list& tensors, std::vector<double> rates, bool held) {
  IfOn([&] {
    std::vector<Item> items;
    std::vector<nb::object> temporaries;
    Collect(ids, tensors, nb::none(), items, temporaries);
    void* const stream = Pointer<void>(CurrentStream());
    const nb::gil_scoped_release unlocked;
    Rank::DeclareCheckpoint(path, items, std::move(rates), held, stream);
  });
}

void TensorRank::Close(shim::Collector::Ending ending, uintptr_t scratch) {
  if (collector() == nullptr || !fail_.is_valid()) return;
  if (!std::exchange(on, false)) device_ = -1;       // The device may be what has failed.
  const nb::object fail = std::exchange(fail_, {});  // These refer back to the model.
  const nb::object why_unreadable = std::exchange(why_unreadable_, {});
  WithStaged([&](Stream stream) {
    Rank::Close(std::move(ending), staged_, Pointer<double>(scratch), stream);
    return absl::OkStatus();
  });
}

std::vector<size_t> TensorRank::Collect(const std::vector<uint32_t>& ids, const nb::list& tensors,
                                        nb::handle scales, std::vector<Item>& items,
                                        std::vector<nb::object>& held) {
  if (ids.size() != tensors.size()) throw std::invalid_argument("ids and tensors differ in number");
  const bool one_scale = !nb::isinstance<nb::list>(scales);
  std::array<std::optional<Scale>, 2> known;  // For the device, and for what is offloaded.
  std::vector<size_t> left_out;
  if (items.empty()) items.reserve(ids.size());
  for (size_t i = 0; i < ids.size(); ++i) {
    const nb::handle tensor = held.emplace_back(tensors[i]);
    const auto found = tensor.is_none() ? std::nullopt : reader_->Read(tensor, held);
    if (!found) {
      if (!tensor.is_none()) NoteUnreadable(ids[i], tensor);
      left_out.push_back(i);
      continue;
    }
    std::optional<Scale>& scale = known[found->offloaded ? 1 : 0];
    if (!scale || !one_scale) {
      scale = reader_->ReadScale(one_scale ? nb::borrow(scales) : scales[i], found->offloaded);
    }
    items.push_back(ItemOf(ids[i], *found, *scale));
  }
  return left_out;
}

std::optional<shim::Collector::UpdateItem> TensorRank::UpdateOf(nb::handle update) const {
  shim::Collector::UpdateItem item{nb::cast<uint32_t>(update[0])};
  UpdateReading& reading = item.reading;
  if (nb::len(nb::object(update[1])) != UpdateReading::kParts) return std::nullopt;
  for (int part = 0; part < UpdateReading::kParts; ++part) {
    const auto found = reader_->ReadPlain(update[1][part]);
    if (!found || !found->reading.view.contiguous()) return std::nullopt;
    const TensorView& view = found->reading.view;
    if (part > 0 && (view.count != reading.count || found->offloaded != item.offloaded)) {
      return std::nullopt;
    }
    item.offloaded = found->offloaded;
    reading.count = view.count;
    reading.data[part] = view.data;
    reading.dtypes[part] = view.dtype;
  }
  reading.beta1 = nb::cast<double>(update[2]);
  reading.beta2 = nb::cast<double>(update[3]);
  reading.epsilon = nb::cast<double>(update[4]);
  reading.rate = reader_->ReadScale(update[5], item.offloaded);
  reading.steps = reader_->ReadScale(update[6], item.offloaded);
  return item;
}

TensorRank::Item TensorRank::ItemOf(uint32_t id, const TensorReader::Found& found,
                                    Scale scale) const {
  Item item{id, found.reading, false, found.offloaded};
  item.reading.scale = scale;
  item.reading.narrow = narrow_;
  return item;
}

void TensorRank::ObserveItems(std::span<const Item> items, uintptr_t stream) {
  int64_t elements = 0;
  for (const Item& item : items) elements += item.reading.view.count;
  std::optional<nb::gil_scoped_release> unlocked;
  if (elements > kReleaseGilAbove) unlocked.emplace();
  Check(collector()->Observe(items, Pointer<void>(stream)));
}

}  // namespace gradwatch::python

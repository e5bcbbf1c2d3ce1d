#include "shim/python/collector.h"

#include <nanobind/stl/array.h>
#include <nanobind/stl/map.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include <array>
#include <span>

#include "kernels/cpu/backend.h"
#include "kernels/cpu/summarize.h"
#include "kernels/cuda/cuda.h"
#include "shim/python/calls.h"
#include "shim/python/tensor_reader.h"
#include "shim/python/text.h"
#include "shim/step/collector.h"

namespace gradwatch::python {
namespace {

namespace nb = nanobind;
using shim::Collector;
using shim::Schedule;

// Below this many elements, giving up the GIL costs more than it frees.
constexpr int64_t kReleaseGilAbove = 1 << 16;

// The Collector, taking tensors. Hooks call observe from any thread; the rest is the training
// thread's.
class TensorCollector {
 public:
  TensorCollector(const Collector::Options& options, int device, DType narrow, nb::object plain)
      : reader_(device, std::move(plain)),
        narrow_(narrow),
        device_(device),
        threads_(options.threads),
        collector_(
            device < 0 ? cpu::MakeBackend(options.threads) : Unwrap(cuda::MakeBackend(device)),
            options) {}

  Collector& collector() { return collector_; }

  bool Observe(uint32_t id, nb::handle tensor, nb::handle scale, uintptr_t stream) {
    std::vector<nb::object> temporaries;
    const auto found = reader_.Read(tensor, temporaries);
    if (!found) return false;
    Collector::Item item = ItemOf(id, *found, reader_.ReadScale(scale, found->offloaded), false);
    item.leading = reader_.LeadingSize(tensor);
    ObserveItems({&item, 1}, stream);
    return true;
  }

  std::vector<size_t> ObserveMany(const std::vector<uint32_t>& ids, const nb::list& tensors,
                                  nb::handle scale, uintptr_t stream) {
    std::vector<Collector::Item> items;
    items.reserve(ids.size());
    std::vector<nb::object> held;
    std::vector<size_t> left_out = Collect(ids, tensors, scale, false, items, held);
    ObserveItems(items, stream);
    return left_out;
  }

  // Each is an id, the UpdateReading's four arrays, both betas, epsilon, the rate and the steps.
  void ObserveUpdates(const nb::list& updates, uintptr_t stream) {
    std::vector<Collector::UpdateItem> items;
    std::vector<nb::object> temporaries;
    for (const nb::handle update : updates) {
      if (const auto item = UpdateOf(update, temporaries)) {
        items.push_back(*item);
      } else {
        collector_.CountLost(1);
      }
    }
    const nb::gil_scoped_release unlocked;
    Check(collector_.ObserveUpdates(items, Pointer<void>(stream)));
  }

  std::vector<size_t> Stage(const std::vector<uint32_t>& ids, const nb::list& tensors,
                            nb::handle scale, bool quiet) {
    return Collect(ids, tensors, scale, quiet, staged_, held_);
  }

  void Vote(uintptr_t ballot, uintptr_t stream) {
    WithStaged(
        [&] { return collector_.Vote(staged_, Pointer<double>(ballot), Pointer<void>(stream)); });
  }

  nb::dict ReadGradients(uintptr_t stream) {
    auto summaries = [&] {
      const nb::gil_scoped_release unlocked;
      return collector_.ReadGradients(Pointer<void>(stream));
    }();
    nb::dict sums;
    for (const auto& [id, s] : Unwrap(std::move(summaries))) {
      const auto count = static_cast<double>(s.count);
      sums[nb::int_(id)] = nb::make_tuple(count, s.near_zero, s.mean * count, s.norm() * s.norm());
    }
    return sums;
  }

  // From any thread. It waits for the device to read `tensors`.
  void DeclareCheckpoint(const nb::bytes& path, int64_t step, bool held,
                         const std::vector<uint32_t>& ids, const nb::list& tensors,
                         std::vector<double> rates, uintptr_t stream) {
    std::vector<Collector::Item> items;
    std::vector<nb::object> temporaries;
    Collect(ids, tensors, nb::none(), false, items, temporaries);
    Checkpoint checkpoint{Bytes(path), step};
    const nb::gil_scoped_release unlocked;
    collector_.DeclareCheckpoint(
        std::move(checkpoint),
        {.weights = ReadNow(items, Pointer<void>(stream)), .rates = std::move(rates)}, held);
  }

  // For the next Finish or Close.
  void SetRates(std::vector<double> rates) { rates_ = std::move(rates); }
  void SetResumedFrom(const nb::bytes& path) { resumed_from_ = Bytes(path); }

  // These two go with the next Finish.
  void AddNote(const nb::str& name, const std::vector<nb::str>& values,
               std::optional<uint32_t> length) {
    shim::Note& note = notes_.emplace_back(shim::Note{Bytes(name), {}, length});
    for (const nb::str& value : values) note.values.push_back(Bytes(value));
  }
  void SetRandom(uint32_t hash) { random_ = hash; }

  void Finish(uintptr_t tally, std::optional<int64_t> step, std::optional<double> learning_rate,
              nb::handle scale, bool guarded, shim::Outcome previous, bool updated,
              Objective objective, std::optional<std::array<std::vector<uint32_t>, 3>> obstacles,
              uintptr_t stream) {
    shim::StepFacts facts{step,     learning_rate, !scale.is_none(), guarded,
                          previous, updated,       objective};
    facts.notes = std::exchange(notes_, {});
    facts.random = std::exchange(random_, 0);
    facts.rates = std::exchange(rates_, {});
    facts.resumed_from = std::exchange(resumed_from_, {});
    if (obstacles) facts.obstacles = {(*obstacles)[0], (*obstacles)[1], (*obstacles)[2]};
    const Scale loss_scale = reader_.ReadScale(scale);
    WithStaged([&] {
      return collector_.Finish(facts, staged_, Pointer<double>(tally), loss_scale,
                               Pointer<void>(stream));
    });
  }

  void Close(Collector::Ending ending, uintptr_t scratch, uintptr_t stream) {
    ending.rates = std::exchange(rates_, {});
    WithStaged([&] {
      collector_.Close(ending, staged_, Pointer<double>(scratch), Pointer<void>(stream));
      return absl::OkStatus();
    });
  }

  int64_t Room() const { return int64_t{kMaxRows} - int64_t(collector_.Rows() + staged_.size()); }

 private:
  // Returns the positions of the tensors that are None or cannot be read.
  std::vector<size_t> Collect(const std::vector<uint32_t>& ids, const nb::list& tensors,
                              nb::handle scale, bool quiet, std::vector<Collector::Item>& items,
                              std::vector<nb::object>& held) const {
    if (ids.size() != tensors.size()) throw nb::value_error("ids and tensors differ in number");
    std::array<std::optional<Scale>, 2> scales;  // For the device, and for what is offloaded.
    std::vector<size_t> left_out;
    for (size_t i = 0; i < ids.size(); ++i) {
      const nb::handle tensor = held.emplace_back(tensors[i]);
      const auto found = tensor.is_none() ? std::nullopt : reader_.Read(tensor, held);
      if (!found) {
        left_out.push_back(i);
        continue;
      }
      std::optional<Scale>& own = scales[found->offloaded ? 1 : 0];
      if (!own) own = reader_.ReadScale(scale, found->offloaded);
      items.push_back(ItemOf(ids[i], *found, *own, quiet));
    }
    return left_out;
  }

  std::optional<Collector::UpdateItem> UpdateOf(nb::handle update,
                                                std::vector<nb::object>& temporaries) const {
    Collector::UpdateItem item{nb::cast<uint32_t>(update[0])};
    UpdateReading& reading = item.reading;
    for (int part = 0; part < UpdateReading::kParts; ++part) {
      const auto found = reader_.Read(update[1][part], temporaries);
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
    reading.rate = reader_.ReadScale(update[5], item.offloaded);
    reading.steps = reader_.ReadScale(update[6], item.offloaded);
    return item;
  }

  Collector::Item ItemOf(uint32_t id, const TensorReader::Found& found, Scale scale,
                         bool quiet) const {
    Collector::Item item{id, found.reading, quiet, found.offloaded};
    item.reading.scale = scale;
    item.reading.narrow = narrow_;
    return item;
  }

  // Nothing, if the device has no memory to spare. The next vote reads the weights in any case.
  std::vector<Observation> ReadNow(std::span<const Collector::Item> items, Stream stream) const {
    std::vector<Observation> found;
    for (const bool on_host : {true, false}) {
      std::vector<Reading> readings;
      for (const Collector::Item& item : items) {
        if ((item.offloaded || device_ < 0) != on_host) continue;
        readings.emplace_back(item.reading).any_order = true;
        found.push_back({item.tensor, item.reading.view.dtype});
      }
      if (readings.empty()) continue;
      const auto summaries =
          on_host ? absl::StatusOr<std::vector<Summary>>(cpu::Summarize(readings, threads_))
                  : cuda::Summarize(device_, readings, stream);
      if (!summaries.ok()) return {};
      for (size_t i = 0; i < readings.size(); ++i) {
        found[found.size() - readings.size() + i].summary = (*summaries)[i];
      }
    }
    return found;
  }

  void ObserveItems(std::span<const Collector::Item> items, uintptr_t stream) {
    int64_t elements = 0;
    for (const Collector::Item& item : items) elements += item.reading.view.count;
    std::optional<nb::gil_scoped_release> unlocked;
    if (elements > kReleaseGilAbove) unlocked.emplace();
    Check(collector_.Observe(items, Pointer<void>(stream)));
  }

  template <class Action>
  void WithStaged(Action action) {
    absl::Status status;
    {
      const nb::gil_scoped_release unlocked;
      status = action();
    }
    staged_.clear();
    held_.clear();
    Check(status);
  }

  const TensorReader reader_;
  const DType narrow_;
  const int device_;
  const int threads_;
  Collector collector_;
  std::vector<Collector::Item> staged_;
  std::vector<nb::object> held_;
  std::vector<shim::Note> notes_;
  uint32_t random_ = 0;
  std::vector<double> rates_;
  std::string resumed_from_;
};

}  // namespace

void BindCollector(nb::module_& module) {
  using nb::literals::operator""_a;
  nb::class_<TensorCollector>(module, "Collector")
      .def(
          "__init__",
          [](TensorCollector* self, const std::string& address, const nb::str& job,
             const nb::str& attempt, const nb::str& key, uint32_t rank, uint32_t world_size,
             uint32_t local_ranks, const nb::str& host, const nb::str& device_name, int device,
             int threads, DType narrow, const std::map<Kind, uint64_t>& every,
             uint64_t histogram_every, const nb::callable& plain, bool stops_itself) {
            Schedule schedule;
            for (const auto& [kind, steps] : every) schedule.SetEvery(kind, steps);
            schedule.SetHistogramsEvery(histogram_every);
            const Hello hello{Bytes(job), Bytes(attempt), Bytes(key),  rank,
                              world_size, local_ranks,    Bytes(host), Bytes(device_name)};
            new (self)
                TensorCollector({ParseAddress(address), hello, schedule, threads, stops_itself},
                                device, narrow, plain);
          },
          "address"_a, "job"_a, "attempt"_a, "key"_a, "rank"_a, "world_size"_a, "local_ranks"_a,
          "host"_a, "device_name"_a, "device"_a, "threads"_a, "narrow"_a, "every"_a,
          "histogram_every"_a, "plain"_a, "stops_itself"_a)
      .def("register",
           [](TensorCollector& self, const nb::str& name, Kind kind, uint32_t owner,
              uint32_t copies, bool data_parallel, bool scattered, bool frozen) {
             return Unwrap(self.collector().Register(
                 {Bytes(name), kind, owner, copies, data_parallel, scattered, frozen}));
           })
      .def(
          "sends",
          [](TensorCollector& self, Kind kind, bool of_model) {
            return self.collector().Sends(kind, of_model);
          },
          "kind"_a, "of_model"_a = false)
      .def("at_vote",
           [](TensorCollector& self, Kind kind) { return self.collector().AtVote(kind); })
      .def("observe", &TensorCollector::Observe, "id"_a, "tensor"_a, "scale"_a.none(), "stream"_a)
      .def("observe_many", &TensorCollector::ObserveMany, "ids"_a, "tensors"_a, "scale"_a.none(),
           "stream"_a)
      .def("observe_updates", &TensorCollector::ObserveUpdates)
      .def("count_lost",
           [](TensorCollector& self, uint32_t count) { self.collector().CountLost(count); })
      .def("expect", [](TensorCollector& self,
                        const std::vector<uint32_t>& ids) { self.collector().Expect(ids); })
      .def("count_evaluation", [](TensorCollector& self) { self.collector().CountEvaluation(); })
      .def("stage", &TensorCollector::Stage, "ids"_a, "tensors"_a, "scale"_a.none(),
           "quiet"_a = false)
      .def("vote", &TensorCollector::Vote)
      .def("read_gradients", &TensorCollector::ReadGradients)
      .def("finish", &TensorCollector::Finish, "tally"_a, "step"_a.none(), "learning_rate"_a.none(),
           "scale"_a.none(), "guarded"_a, "previous"_a, "updated"_a, "objective"_a,
           "obstacles"_a.none(), "stream"_a)
      .def("set_paused",
           [](TensorCollector& self, bool paused) { self.collector().SetPaused(paused); })
      .def("set_abandoned",
           [](TensorCollector& self, uint32_t passes, const nb::str& origin) {
             self.collector().SetAbandoned(passes, Bytes(origin));
           })
      .def("note_unwatched",
           [](TensorCollector& self, const nb::str& reason) {
             self.collector().NoteUnwatched(Bytes(reason));
           })
      .def("add_note", &TensorCollector::AddNote, "name"_a, "values"_a, "length"_a.none())
      .def("set_random", &TensorCollector::SetRandom)
      .def("set_rates", &TensorCollector::SetRates)
      .def("set_resumed_from", &TensorCollector::SetResumedFrom)
      .def("declare_checkpoint", &TensorCollector::DeclareCheckpoint)
      .def("release_checkpoint",
           [](TensorCollector& self, const nb::bytes& path) {
             self.collector().ReleaseCheckpoint(Bytes(path));
           })
      .def(
          "mailbox", [](TensorCollector& self) { return self.collector().mailbox(); },
          nb::rv_policy::reference_internal)
      .def("rows", [](TensorCollector& self) { return self.collector().Rows(); })
      .def("room", &TensorCollector::Room)
      .def(
          "discard",
          [](TensorCollector& self, size_t first, size_t end, bool backward) {
            self.collector().Discard(backward ? Pass::kBackward : Pass::kForward, first, end);
          },
          "first"_a, "end"_a, "backward"_a = false)
      .def("close", [](TensorCollector& self, shim::Outcome last, const nb::str& error,
                       const nb::str& crash, bool secondary, bool interrupted,
                       bool cleared_gradients, uintptr_t scratch, uintptr_t stream) {
        const bool clean = Bytes(crash).empty() && !interrupted;
        self.Close(
            {last, Bytes(error), Bytes(crash), secondary, interrupted, clean, cleared_gradients},
            scratch, stream);
      });
}

}  // namespace gradwatch::python

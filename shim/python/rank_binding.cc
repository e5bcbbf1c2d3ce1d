#include <nanobind/stl/array.h>
#include <nanobind/stl/map.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include "shim/python/bindings.h"
#include "shim/python/rank.h"
#include "shim/python/text.h"

namespace gradwatch::python {
namespace {

using nb::literals::operator""_a;
using Class = nb::class_<TensorRank>;
using Ids = std::vector<uint32_t>;
using Unlocked = nb::call_guard<nb::gil_scoped_release>;

// One of the Collector's methods, for a rank that has been opened.
template <class Result, class... Arguments>
auto OfCollector(Result (shim::Collector::*method)(Arguments...)) {
  return [=](TensorRank& self, Arguments... arguments) {
    return (self.collector()->*method)(arguments...);
  };
}

nb::list AsBytes(const std::vector<std::string>& texts) {
  nb::list all;
  for (const std::string& text : texts) all.append(nb::bytes(text.data(), text.size()));
  return all;
}

void Open(TensorRank& self, const std::string& address, const nb::str& job, const nb::str& attempt,
          const nb::str& key, uint32_t rank, uint32_t world_size, uint32_t local_ranks,
          const nb::str& host_name, const nb::str& device_name, int device, int threads,
          DType narrow, const std::map<Kind, uint64_t>& every, uint64_t histogram_every,
          bool keeps_votes, nb::handle host) {
  shim::Schedule schedule;
  for (const auto& [kind, steps] : every) schedule.SetEvery(kind, steps);
  schedule.SetHistogramsEvery(histogram_every);
  const Hello hello{Bytes(job), Bytes(attempt), Bytes(key),       rank,
                    world_size, local_ranks,    Bytes(host_name), Bytes(device_name)};
  self.Open({ParseAddress(address), hello, schedule, threads, false, keeps_votes}, device, narrow,
            host);
}

void Finish(TensorRank& self, uintptr_t tally, std::optional<int64_t> step,
            std::optional<double> learning_rate, nb::handle scale, bool guarded,
            shim::Outcome previous, bool updated, Objective objective,
            std::optional<std::array<Ids, 3>> obstacles, uint32_t random,
            std::vector<double> rates) {
  shim::StepFacts facts{step,     learning_rate, !scale.is_none(), guarded,
                        previous, updated,       objective};
  if (obstacles) facts.obstacles = {(*obstacles)[0], (*obstacles)[1], (*obstacles)[2]};
  facts.random = random;
  facts.rates = std::move(rates);
  facts.apart = self.votes_apart;
  facts.audited = self.audited;
  self.Finish(std::move(facts), tally, scale);
}

void Close(TensorRank& self, shim::Outcome last, const nb::str& error, const nb::str& crash,
           bool secondary, bool interrupted, std::optional<bool> first, bool cleared_gradients,
           std::vector<double> rates, uintptr_t scratch) {
  const bool clean = Bytes(crash).empty() && !interrupted;
  self.Close({last, Bytes(error), Bytes(crash), secondary, interrupted, clean, cleared_gradients,
              std::move(rates), first},
             scratch);
}

void BindReading(Class& rank) {
  rank.def("open", &Open)
      .def_rw("on", &TensorRank::on)
      .def_rw("names_rows", &TensorRank::names_rows)
      .def_rw("votes_apart", &TensorRank::votes_apart)
      .def_rw("audited", &TensorRank::audited)
      .def_rw("by_sample", &TensorRank::by_sample)
      .def_rw("token_rows", &TensorRank::token_rows)
      .def(
          "id_of",
          [](TensorRank& self, Kind kind, const nb::str& name,
             std::optional<TensorRank::Placement> placement, bool frozen,
             bool dense) { return self.IdOf(kind, Bytes(name), placement, frozen, dense); },
          "kind"_a, "name"_a, "placement"_a = nb::none(), "frozen"_a = false, "dense"_a = false)
      .def("sends", [](TensorRank& self, Kind kind) { return self.collector()->Sends(kind); })
      .def("at_vote", OfCollector(&shim::Collector::AtVote))
      .def("count_lost", OfCollector(&shim::Collector::CountLost))
      .def("count_evaluation", OfCollector(&shim::Collector::CountEvaluation))
      .def("expect", [](TensorRank& self, const Ids& ids) { self.collector()->Expect(ids); })
      .def(
          "observe",
          [](TensorRank& self, uint32_t id, nb::handle tensor, nb::handle scale, bool second_run) {
            self.Observe(id, tensor, scale, second_run ? shim::Tag::kSecondRun : shim::Tag::kNone);
          },
          "id"_a, "tensor"_a.none(), "scale"_a = nb::none(), "second_run"_a = false)
      .def("observe_evaluation", &TensorRank::ObserveEvaluation)
      .def("observe_scalar", &TensorRank::ObserveScalar)
      .def("add_scalar",
           [](TensorRank& self, uint32_t id, double value, bool earlier) {
             self.AddScalar({id, value, earlier});
           })
      .def(
          "observe_many",
          [](TensorRank& self, const nb::dict& tensors, nb::handle scale) {
            return self.ObserveMany(nb::cast<Ids>(tensors.keys()), tensors.values(), scale, {});
          },
          "tensors"_a, "scale"_a = nb::none())
      .def("observe_updates", &TensorRank::ObserveUpdates)
      .def("stage", &TensorRank::Stage, "ids"_a, "tensors"_a, "scales"_a = nb::none(),
           "quiet"_a = std::vector<bool>())
      .def("skip", &TensorRank::Skip)
      .def("room", &TensorRank::Room)
      .def("rows", [](TensorRank& self) { return self.collector() ? self.collector()->Rows() : 0; })
      .def("discard", [](TensorRank& self, size_t first, size_t end, bool backward) {
        if (self.on)
          self.collector()->Discard(backward ? Pass::kBackward : Pass::kForward, first, end);
      });
}

void BindSteps(Class& rank) {
  rank.def("cast", &TensorRank::Cast)
      .def("has_cast", [](TensorRank& self) { return self.on && self.collector()->HasVoted(); })
      .def("requests",
           [](TensorRank& self) {
             const std::vector<VoteEntry> entries = self.Requests();
             return std::vector<int>(entries.begin(), entries.end());
           })
      .def("read_gradients", &TensorRank::ReadGradients)
      .def("wants_rates", &TensorRank::WantsRates)
      .def("finish", &Finish, "tally"_a, "step"_a.none(), "learning_rate"_a.none(),
           "scale"_a.none(), "guarded"_a, "previous"_a, "updated"_a, "objective"_a,
           "obstacles"_a.none(), "random"_a, "rates"_a)
      .def("pause", &TensorRank::Pause)
      .def("set_abandoned",
           [](TensorRank& self, uint32_t passes, const nb::str& origin) {
             self.collector()->SetAbandoned(passes, Bytes(origin));
           })
      .def("note_unwatched",
           [](TensorRank& self, const nb::str& reason) {
             if (self.collector() != nullptr) self.collector()->NoteUnwatched(Bytes(reason));
           })
      .def("note_unseen",
           [](TensorRank& self, const nb::str& what, const nb::str& why) {
             if (self.collector() != nullptr)
               self.collector()->NoteUnseen(Bytes(what) + ": " + Bytes(why));
           })
      .def(
          "add_note",
          [](TensorRank& self, const nb::str& name, const nb::list& values,
             std::optional<uint32_t> length) {
            shim::Note note{Bytes(name), {}, length};
            for (const nb::handle value : values) note.values.push_back(Bytes(nb::str(value)));
            self.AddNote(std::move(note));
          },
          "name"_a, "values"_a, "length"_a.none())
      .def("take_votes",
           [](TensorRank& self) {
             nb::list all;
             if (self.collector() == nullptr) return all;
             for (const auto& [step, relative, vote] : self.collector()->TakeVotes()) {
               all.append(nb::make_tuple(step + (relative ? self.StepOffset() : 0), vote.grad_norm,
                                         vote.loss, vote.nonfinite()));
             }
             return all;
           })
      .def("is_heard", &TensorRank::IsHeard)
      .def("close", &Close, "last"_a, "error"_a, "crash"_a, "secondary"_a, "interrupted"_a,
           "first"_a.none(), "cleared_gradients"_a, "rates"_a, "scratch"_a);
}

void BindMail(Class& rank) {
  using shim::Incidents;
  rank.def("read_mail", &TensorRank::ReadMail, "wait"_a = false, Unlocked())
      .def("step_offset", &TensorRank::StepOffset)
      .def("incidents",
           [](TensorRank& self) {
             return AsBytes(self.WithIncidents(std::mem_fn(&Incidents::All)));
           })
      .def("take_fresh",
           [](TensorRank& self) {
             return AsBytes(self.WithIncidents(std::mem_fn(&Incidents::TakeFresh)));
           })
      .def("reason_to_stop",
           [](TensorRank& self) {
             return self.WithIncidents(std::mem_fn(&Incidents::reason_to_stop));
           })
      .def("in_doubt",
           [](TensorRank& self) { return self.WithIncidents(std::mem_fn(&Incidents::InDoubt)); })
      .def("post_rerun", [](TensorRank& self, Rerun::Outcome outcome, const nb::str& operation,
                            bool only_read, const nb::str& inside, const nb::str& source,
                            uint32_t where) {
        self.Post({0, outcome, Bytes(operation), only_read, Bytes(inside), Bytes(source), where});
      });
}

// Runs an action on paths without the GIL, since a file system may be slow.
template <class... Paths, class Action>
auto OnPaths(Action action) {
  return [=](TensorRank& self, const Paths&... paths) {
    const std::tuple texts{Bytes(paths)...};
    const nb::gil_scoped_release unlocked;
    return std::apply([&](const auto&... each) { return action(self, each...); }, texts);
  };
}

void BindCheckpoints(Class& rank) {
  using Path = const std::string&;
  rank.def("set_resumed_from", OnPaths<nb::bytes>(std::mem_fn(&TensorRank::SetResumedFrom)))
      .def("declare_checkpoint",
           [](TensorRank& self, const nb::bytes& path, const nb::dict& saved,
              std::vector<double> rates, bool held) {
             self.DeclareCheckpoint(Bytes(path), nb::cast<Ids>(saved.keys()), saved.values(),
                                    std::move(rates), held);
           })
      .def("release_checkpoint", OnPaths<nb::bytes>([](TensorRank& self, Path path) {
             if (self.collector() != nullptr) self.collector()->ReleaseCheckpoint(path);
           }))
      .def("spares", OnPaths<nb::bytes>([](TensorRank& self, Path path) {
             return self.WithRotation([&](shim::Rotation& it) { return it.Spares(path); });
           }))
      .def("note_deleted", OnPaths<nb::bytes>([](TensorRank& self, Path path) {
             self.WithRotation([&](shim::Rotation& it) { it.NoteDeleted(path); });
           }))
      .def("withdraw_checkpoint", OnPaths<nb::bytes>(std::mem_fn(&TensorRank::WithdrawCheckpoint)))
      .def("set_aside", OnPaths<nb::bytes, nb::bytes>(std::mem_fn(&TensorRank::SetAside)))
      .def("delete_released", &TensorRank::DeleteReleased, Unlocked());
}

}  // namespace

void BindRank(nb::module_& module) {
  module.attr("MAX_NOTE_ITEMS") = shim::Rank::kMaxNoteItems;
  module.attr("MAX_PATH_BYTES") = kMaxPathBytes;
  module.attr("MAX_RATES") = kMaxRates;
  module.attr("MAX_SCALARS") = kMaxScalars;
  module.attr("MAX_SCALAR_NAME_BYTES") = kMaxScalarNameBytes;
  module.attr("AUDITS_TO_TRUST") = shim::Auditor::kAuditsToTrust;
  nb::enum_<Rerun::Outcome>(module, "RerunOutcome")
      .value("unclear", Rerun::Outcome::kUnclear)
      .value("pending", Rerun::Outcome::kPending)
      .value("same_bits", Rerun::Outcome::kSameBits)
      .value("repeated", Rerun::Outcome::kRepeated)
      .value("not_repeated", Rerun::Outcome::kNotRepeated);
  nb::enum_<shim::StopOn>(module, "StopOn")
      .value("warning", shim::StopOn::kWarning)
      .value("critical", shim::StopOn::kCritical)
      .value("never", shim::StopOn::kNever);
  Class rank(module, "Rank");
  rank.def(nb::init<shim::StopOn>());
  BindReading(rank);
  BindSteps(rank);
  BindMail(rank);
  BindCheckpoints(rank);
}

}  // namespace gradwatch::python

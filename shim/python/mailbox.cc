#include "shim/python/mailbox.h"

#include "shim/python/text.h"
#include "shim/send/mailbox.h"

namespace gradwatch::python {

void BindMailbox(nanobind::module_& module) {
  namespace nb = nanobind;
  using shim::Mailbox;
  module.attr("MAX_NOTE_BYTES") = kMaxNoteBytes;
  module.attr("MAX_PATH_BYTES") = kMaxPathBytes;
  module.attr("MAX_RATES") = kMaxRates;
  module.attr("MAX_CHECKPOINTS") = kMaxCheckpoints;
  nb::enum_<Rerun::Outcome>(module, "RerunOutcome")
      .value("unclear", Rerun::Outcome::kUnclear)
      .value("pending", Rerun::Outcome::kPending)
      .value("same_bits", Rerun::Outcome::kSameBits)
      .value("repeated", Rerun::Outcome::kRepeated)
      .value("not_repeated", Rerun::Outcome::kNotRepeated);
  nb::class_<Mailbox>(module, "Mailbox")
      .def("post_move",
           [](Mailbox& self, const nb::bytes& from, const nb::bytes& to) {
             self.Post(Checkpoint{.path = Bytes(to), .moved_from = Bytes(from)});
           })
      .def("take_keep",
           [](Mailbox& self) -> nb::object {
             const std::optional<Keep> keep = self.TakeKeep();
             if (!keep) return nb::none();
             const auto list = [](const std::vector<std::string>& paths) {
               nb::list all;
               for (const std::string& path : paths)
                 all.append(nb::bytes(path.data(), path.size()));
               return all;
             };
             return nb::make_tuple(list(keep->settled), list(keep->recent), keep->harmed);
           })
      .def("step_offset", &Mailbox::step_offset)
      .def("post_rerun",
           [](Mailbox& self, uint64_t sequence, Rerun::Outcome outcome, const nb::str& operation,
              bool only_read, const nb::str& inside, const nb::str& source, uint32_t rank) {
             self.Post(Rerun{sequence, outcome, Bytes(operation), only_read, Bytes(inside),
                             Bytes(source), rank});
           })
      .def("take_news",
           [](Mailbox& self) {
             nb::list all;
             for (const News& news : self.TakeNews()) {
               all.append(nb::make_tuple(nb::bytes(news.json.data(), news.json.size()), news.stops,
                                         news.pending));
             }
             return all;
           })
      .def("await_judgement", [](Mailbox& self, uint64_t sequence, int milliseconds) {
        const nb::gil_scoped_release unlocked;
        return self.AwaitJudgement(sequence, std::chrono::milliseconds(milliseconds));
      });
}

}  // namespace gradwatch::python

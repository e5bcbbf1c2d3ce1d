// gradwatch._core: the private binding of the Rank, the hooks and the kernels. _core.pyi has its
// types.
#include <nanobind/nanobind.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>

#include <span>

#include "base/text.h"
#include "kernels/cpu/scan.h"
#include "kernels/cpu/summarize.h"
#include "kernels/cuda/cuda.h"
#include "shim/python/bindings.h"
#include "shim/python/calls.h"
#include "shim/python/tensor_reader.h"
#include "shim/python/text.h"
#include "shim/send/identity.h"
#include "shim/send/link.h"
#include "shim/step/collector.h"

namespace gradwatch::python {
namespace {

using shim::Schedule;

std::optional<std::string> ProblemIn(const absl::Status& status) {
  return status.ok() ? std::nullopt : std::optional(Printable(std::string(status.message())));
}

nb::tuple Fields(const Summary& s) {
  const auto index = [](int64_t i) { return i == kNoIndex ? std::nullopt : std::optional(i); };
  return nb::make_tuple(s.count, s.nan, s.pos_inf, s.neg_inf, s.zeros, s.near_zero, s.underflow,
                        s.norm(), s.rms(), s.mean, s.abs_mean, s.std, s.min, s.max, s.abs_min,
                        s.abs_max(), index(s.abs_argmin), index(s.abs_argmax),
                        index(s.first_nonfinite), s.fingerprint);
}

Reading ReadOnDevice(const TensorReader& reader, nb::handle tensor,
                     std::vector<nb::object>& temporaries) {
  const std::optional<TensorReader::Found> found = reader.Read(tensor, temporaries);
  if (found && !found->offloaded) return found->reading;
  throw nb::type_error("a tensor has no elements in memory that can be read");
}

nb::list Summarize(const nb::list& tensors, double scale, DType narrow, int device, int threads,
                   uintptr_t stream, const nb::callable& plain) {
  const TensorReader reader(device, plain);
  std::vector<nb::object> temporaries;
  std::vector<Reading> readings;
  for (const nb::handle tensor : tensors) {
    Reading& reading = readings.emplace_back(ReadOnDevice(reader, tensor, temporaries));
    reading.scale.host = scale;
    reading.narrow = narrow;
  }
  std::vector<Summary> summaries;
  {
    const nb::gil_scoped_release unlocked;
    summaries = device < 0 ? cpu::Summarize(readings, threads)
                           : Unwrap(cuda::Summarize(device, readings, Pointer<void>(stream)));
  }
  nb::list fields;
  for (const Summary& summary : summaries) fields.append(Fields(summary));
  return fields;
}

nb::dict CountExponents(nb::handle tensor, double scale, const nb::callable& plain) {
  std::vector<nb::object> temporaries;
  Reading reading = ReadOnDevice(TensorReader(-1, plain), tensor, temporaries);
  reading.scale.host = scale;
  const Histogram histogram = cpu::CountExponents(reading);
  nb::dict counts;
  for (int bin = 0; bin < kHistogramBins; ++bin) {
    if (histogram[bin] > 0) counts[nb::int_(kLowestExponent + bin)] = histogram[bin];
  }
  return counts;
}

void BindEnums(nb::module_& module) {
  nb::enum_<Kind> kind(module, "Kind");
  nb::dict default_every;
  for (const KindInfo& info : std::span(kKinds).subspan(1)) {
    kind.value(info.name.data(), info.kind);
    if (info.in_vote != Role::kLoss && info.pass != Pass::kAside) {
      default_every[nb::cast(info.kind)] = info.every;
    }
  }
  module.attr("DEFAULT_EVERY") = default_every;
  nb::enum_<Schedule::Read>(module, "Read")
      .value("no", Schedule::Read::kNo)
      .value("yes", Schedule::Read::kYes)
      .value("if_step_is_bad", Schedule::Read::kIfStepIsBad);
  nb::enum_<DType>(module, "Narrow")
      .value("float16", DType::kFloat16)
      .value("float8_e4m3fn", DType::kFloat8E4M3)
      .value("float8_e5m2", DType::kFloat8E5M2);
  nb::enum_<shim::Outcome>(module, "Outcome")
      .value("unknown", shim::Outcome::kUnknown)
      .value("applied", shim::Outcome::kApplied)
      .value("skipped", shim::Outcome::kSkipped)
      .value("applied_unless_overflow", shim::Outcome::kAppliedUnlessOverflow);

  nb::enum_<Objective>(module, "Objective")
      .value("unknown", Objective::kUnknown)
      .value("minimize", Objective::kMinimize)
      .value("other", Objective::kOther)
      .value("likely_other", Objective::kLikelyOther)
      .value("moving", Objective::kMoving);

  module.attr("STOP_STATUS") = kStopStatus;
  module.attr("SHED") = shim::kShed;
  module.attr("VOTE_SIZE") = kVoteSize;
  module.attr("LARGEST_VOTED") = kLargestVoted;
  for (const auto& [name, entry] : {std::pair{"VOTERS", kVoters},
                                    {"BAD_GRADIENT", kBadGradient},
                                    {"WITH_LOSS", kWithLoss},
                                    {"BAD_LOSS", kBadLoss},
                                    {"UNMEASURED", kUnmeasured},
                                    {"UNCHECKED", kUnchecked},
                                    {"SQUARED_NORM", kSquaredNorm},
                                    {"LOSS_SUM", kLossSum},
                                    {"STOP", kStop},
                                    {"SAVED", kSaved}}) {
    module.attr(name) = static_cast<int>(entry);
  }
}

// A context that keeps an error of ours from the job, and gives it to `action`.
struct OnError {
  nb::object action;

  bool Exit(nb::handle /*kind*/, nb::handle error, nb::handle /*traceback*/) const {
    const bool is_ours = PyErr_GivenExceptionMatches(error.ptr(), PyExc_Exception) != 0;
    if (is_ours) action(error);
    return is_ours;
  }
};

}  // namespace

NB_MODULE(_core, module) {
  using nb::literals::operator""_a;
  // A job may exit with a Watch alive, and that is no cause for a warning.
  nb::set_leak_warnings(false);
  const nb::exception<EarlierDeviceError> earlier(module, "EarlierDeviceError", PyExc_RuntimeError);
  BindEnums(module);
  EarlierDeviceError::python_type = earlier;
  BindRank(module);
  BindPasses(module);
  BindOwnGradients(module);
  BindSnapshot(module);
  nb::class_<OnError>(module, "on_error")
      .def(nb::init<nb::object>())
      .def("__enter__", [](const OnError&) {})
      .def("__exit__", &OnError::Exit, nb::arg().none(), nb::arg().none(), nb::arg().none());
  module.attr("VERSION") = GRADWATCH_VERSION;
  module.def("summarize", &Summarize, "tensors"_a, "scale"_a, "narrow"_a, "device"_a, "threads"_a,
             "stream"_a, "plain"_a);
  module.def("count_exponents", &CountExponents);
  module.def("cpu_target", &cpu::TargetName);
  module.def("limit_cpu_to_avx2", &cpu::LimitToAvx2);
  module.def("cuda_build", &cuda::Build);
  module.def("cuda_self_check", [](int device) { return ProblemIn(cuda::SelfCheck(device)); });
  module.def("ping", [](const std::string& address) {
    const nb::gil_scoped_release unlocked;
    return ProblemIn(shim::Link::Ping(ParseAddress(address)));
  });
  module.def("disabled", &shim::Disabled);
  module.def("host_name", [] { return Printable(shim::HostName()); });
  module.def("default_job",
             [](const nb::str& name) { return Printable(shim::DefaultJob(Bytes(name))); });
  module.def(
      "new_attempt",
      [](const std::optional<nb::str>& job, const nb::str& program) {
        const Hello hello = shim::NewAttempt(job ? Bytes(*job) : shim::DefaultJob(Bytes(program)));
        return nb::make_tuple(Printable(hello.job), hello.attempt, hello.key);
      },
      "job"_a.none(), "program"_a);
  module.def(
      "resolve_address",
      [](const std::optional<std::string>& text) { return ParseAddress(text).ToString(); },
      "text"_a.none());
}

}  // namespace gradwatch::python

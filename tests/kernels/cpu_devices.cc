#include "hwy/targets.h"
#include "kernels/cpu/samples.h"
#include "kernels/cpu/scan.h"
#include "kernels/cpu/summarize.h"
#include "kernels/cpu/update.h"
#include "tests/catch.h"
#include "tests/kernels/device.h"

namespace gradwatch::testing {

// Every Highway target that this machine can run.
std::vector<Device> Devices() {
  std::vector<Device> devices;
  std::vector<int64_t> targets = hwy::SupportedAndGeneratedTargets();
  // An older Highway does not list the portable one. A newer has SSE2 in its place on x86.
  if (HWY_STATIC_TARGET == HWY_EMU128 && targets.back() != HWY_EMU128) {
    targets.push_back(HWY_EMU128);
  }
  devices.reserve(targets.size());
  for (const int64_t target : targets) {
    const auto on_target = [target](auto work) {
      hwy::SetSupportedTargetsForTest(target);
      REQUIRE(std::string(cpu::TargetName()) == hwy::TargetName(target));
      auto result = work();
      hwy::SetSupportedTargetsForTest(0);
      return result;
    };
    devices.push_back({hwy::TargetName(target),
                       [on_target](std::span<const Reading> readings) {
                         return on_target([&] { return cpu::Summarize(readings); });
                       },
                       [on_target](std::span<const UpdateReading> readings) {
                         return on_target([&] { return cpu::MeasureUpdates(readings); });
                       },
                       [](const Reading& reading, const Samples& samples) {
                         std::vector<Row> rows(1 + RowsOfSamples(samples.count));
                         rows.front().summary = cpu::Summarize(reading);
                         cpu::MeasureSamples(reading, samples, &rows[1]);
                         return rows;
                       }});
  }
  return devices;
}

}  // namespace gradwatch::testing

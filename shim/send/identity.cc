#include "shim/send/identity.h"

#include <unistd.h>

#include <array>
#include <atomic>
#include <ctime>
#include <random>

#include "absl/strings/ascii.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "base/text.h"

namespace gradwatch::shim {

std::string HostName() {
  if (std::string host = Variable("GRADWATCH_HOST"); !host.empty()) return Shortened(host);
  std::array<char, 256> name{};
  gethostname(name.data(), name.size() - 1);
  return name.data();
}

std::string DefaultJob(const std::string& program) {
  if (std::string job = Variable("GRADWATCH_JOB"); !job.empty()) return job;
  for (const auto& [name, number] : {std::pair{"SLURM_JOB_NAME", "SLURM_JOB_ID"},
                                     {"PBS_JOBNAME", "PBS_JOBID"},
                                     {"LSB_JOBNAME", "LSB_JOBID"}}) {
    if (Variable(number).empty()) continue;
    return absl::StrCat(Variable(name), Variable(name).empty() ? "" : "-", Variable(number));
  }
  return program;
}

Hello NewAttempt(const std::string& job) {
  const std::time_t now = std::time(nullptr);
  std::tm utc{};
  std::array<char, 32> started{};
  std::strftime(started.data(), started.size(), "%Y%m%d-%H%M%S", gmtime_r(&now, &utc));
  std::random_device random;
  // A sweep starts many attempts in a second, and random names would now and then be the same.
  static std::atomic<uint32_t> count = random();
  return {
      .job = Shortened(job),
      .attempt = absl::StrFormat("%s-%04x", started.data(), (count++ * 0x9E37 + getpid()) & 0xFFFF),
      .key = absl::StrFormat("%08x%08x%08x%08x", random(), random(), random(), random()),
      .host = HostName()};
}

bool Disabled() {
  const std::string value = absl::AsciiStrToLower(Variable("GRADWATCH_DISABLE"));
  return !value.empty() && value != "0" && value != "false" && value != "no";
}

}  // namespace gradwatch::shim

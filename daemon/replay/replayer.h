#pragma once

#include <deque>
#include <functional>
#include <optional>
#include <string>
#include <vector>

#include "daemon/incidents/engine.h"
#include "daemon/replay/log_reader.h"
#include "daemon/rules/settings.h"
#include "daemon/store/attempt_row.h"

namespace gradwatch::daemon {

// Runs the rules over a log's rows. Where the step goes back, a new attempt begins.
class Replayer {
 public:
  static constexpr size_t kMaxAttempts = 10'000;
  static constexpr size_t kMaxIncidents = 50'000;

  struct Attempt {
    AttemptRow row;
    std::vector<Incident> incidents;
  };

  Replayer(std::string job, const Settings& settings) : job_(std::move(job)), settings_(settings) {}

  // `visit` gets each step as the rules see it.
  void ShowStepsTo(std::function<void(const StepRow&)> visit) { visit_ = std::move(visit); }

  absl::Status Add(const LogRow& row);
  std::vector<Attempt> Finish();

 private:
  void RunOldest();
  void EndAttempt(bool superseded);
  Past PastOf(int64_t first_step) const;

  const std::string job_;
  const Settings& settings_;
  std::vector<Attempt> attempts_;
  size_t incidents_ = 0;
  // What is known of an attempt's numbers, which a log has at a steady stride.
  struct Span {
    Past past;
    int64_t first;
    int64_t last;
  };
  std::vector<Span> spans_;
  std::optional<Engine> engine_;
  std::deque<LogRow> ahead_;
  ClosedStep step_;
  std::function<void(const StepRow&)> visit_;
};

}  // namespace gradwatch::daemon

// A table of stories, and what one rule must answer at each of their steps.
#pragma once

#include "daemon/rules/rules.h"
#include "tests/catch.h"
#include "tests/daemon/answers.h"
#include "tests/daemon/story.h"

namespace gradwatch::daemon {

struct Case {
  const char* name;
  std::vector<Part> story;
  std::string answers;
};

inline void Check(const RuleEntry& entry, const std::vector<Case>& cases,
                  const Settings& settings = {}) {
  for (const Case& each : cases) {
    const std::unique_ptr<Rule> rule = entry.make(settings);
    const Story story(each.story);
    std::vector<Answer> answers;
    for (const ClosedStep& step : story.steps()) {
      rule->Resolve(step.previous_applied);
      answers.push_back(rule->Check(step));
    }
    INFO(each.name);
    CHECK(InRuns(answers) == each.answers);
  }
}

}  // namespace gradwatch::daemon

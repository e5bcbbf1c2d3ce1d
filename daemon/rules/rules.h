// The list of rules. Each is one file in this folder, which defines one RuleEntry.
#pragma once

#include <memory>
#include <vector>

#include "daemon/incidents/rule.h"
#include "daemon/rules/settings.h"

namespace gradwatch::daemon {

struct RuleEntry {
  std::unique_ptr<Rule> (*make)(const Settings&);  // The settings must outlive the rule.
  std::vector<Setting> settings;
};

template <class SomeRule>
std::unique_ptr<Rule> Make([[maybe_unused]] const Settings& settings) {
  if constexpr (std::is_constructible_v<SomeRule, const Settings&>) {
    return std::make_unique<SomeRule>(settings);
  } else {
    return std::make_unique<SomeRule>();
  }
}

RuleEntry OverflowEntry();
RuleEntry LossScaleEntry();
RuleEntry GradientEntry();
RuleEntry LossEntry();
RuleEntry NotLearningEntry();
RuleEntry DeadGradientEntry();
RuleEntry HeadroomEntry();
RuleEntry RankOutlierEntry();
RuleEntry ReplicaEntry();
RuleEntry StallEntry();
RuleEntry RankLostEntry();
RuleEntry CrashEntry();
RuleEntry UnwatchedEntry();
RuleEntry AbandonedEntry();
RuleEntry BufferEntry();
RuleEntry StuckWeightsEntry();
RuleEntry UnclearedEntry();
RuleEntry ActivationGrowthEntry();
RuleEntry AttentionLogitsEntry();
RuleEntry UpdateSpikeEntry();
RuleEntry RouterCollapseEntry();
RuleEntry GapEntry();
RuleEntry ResumeEntry();
RuleEntry CorruptionEntry();
RuleEntry EvaluationEntry();
RuleEntry DiscardedGradientsEntry();
RuleEntry DuplicateDataEntry();
RuleEntry SaturationEntry();
RuleEntry StuckAverageEntry();
RuleEntry ReplacedWeightsEntry();
RuleEntry FlatLossEntry();

inline constexpr RuleEntry (*kRules[])() = {OverflowEntry,        LossScaleEntry,
                                            GradientEntry,        LossEntry,
                                            NotLearningEntry,     DeadGradientEntry,
                                            HeadroomEntry,        RankOutlierEntry,
                                            ReplicaEntry,         StallEntry,
                                            RankLostEntry,        CrashEntry,
                                            UnwatchedEntry,       AbandonedEntry,
                                            BufferEntry,          StuckWeightsEntry,
                                            UnclearedEntry,       ActivationGrowthEntry,
                                            AttentionLogitsEntry, UpdateSpikeEntry,
                                            RouterCollapseEntry,  GapEntry,
                                            ResumeEntry,          CorruptionEntry,
                                            EvaluationEntry,      DiscardedGradientsEntry,
                                            DuplicateDataEntry,   SaturationEntry,
                                            StuckAverageEntry,    ReplacedWeightsEntry,
                                            FlatLossEntry};

// One for each of the config file's rules on scalars. `limit` must outlive it.
std::unique_ptr<Rule> MakeScalarRule(const ScalarLimit& limit);

// An Engine with all of the rules. `settings` must outlive it.
inline Engine MakeEngine(Engine::Subject subject, const Settings& settings) {
  std::vector<std::unique_ptr<Rule>> rules;
  for (const auto entry : kRules) rules.push_back(entry().make(settings));
  for (const ScalarLimit& limit : settings.scalars) rules.push_back(MakeScalarRule(limit));
  return {std::move(subject), std::move(rules), settings.overrides};
}

}  // namespace gradwatch::daemon

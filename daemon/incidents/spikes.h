// The origins of an incident's spikes, and how they are told.
#pragma once

#include <span>
#include <string>

#include "daemon/incidents/incident.h"

namespace gradwatch::daemon {

// An incident keeps the origin of its first spike, and of the latest ones.
inline constexpr size_t kMaxSpikeOrigins = 32;

// Adds a spike's origin, or another node's part of that origin. The origin of the first spike is
// also the incident's own.
void AddSpike(Incident& incident, const Spike& spike);

// Brings the incident's own origin up to date, after a finding has replaced it.
void NameFirstSpike(Incident& incident);

// "row 5 of the batch: id=4417 (...)", or a clause for each spike of a series. Or nothing.
std::string SpikeOrigins(const Incident& incident);

// What to do, if most of its spikes have been traced to data or to one rank. Or nothing.
std::string SpikeAdvice(const Incident& incident);

// "3 of 4 spikes have source=web, as 12% of the data ...", of a note in one of the incident's
// spikes. `all` has that incident too. Or nothing.
std::string SharedNote(const Incident& incident, std::span<const Incident> all);

}  // namespace gradwatch::daemon

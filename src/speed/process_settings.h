#pragma once

// Reads and sets the techniques that hold for the whole process, such as threads and the pool.

#include <string>
#include <vector>

#include "autotrainer/plan/settings.h"
#include "plan/technique.h"

#pragma GCC visibility push(default)
namespace autotrainer {

/// Returns the process-wide techniques as they are now. The other members have their defaults.
Settings current_backend();

/// Installs and removes process-wide techniques to match `settings`, touching only what differs.
void apply_backend(const Settings& settings);

/// Changes only the process-wide techniques in which `to` differs from `from`. Returns the keys of
/// those that the program has changed since `from` was applied, which are left as they are.
std::vector<std::string> switch_backend(const Settings& from, const Settings& to);

/// Registers a process-wide technique that is either on or off.
UseCount& register_switch(Technique technique, bool (*is_on)(), void (*set)(bool));

}  // namespace autotrainer
#pragma GCC visibility pop

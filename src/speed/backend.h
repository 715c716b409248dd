#pragma once

#include "autotrainer/plan/settings.h"

namespace autotrainer {

/// The process-wide members of Settings as they are now. The others have their defaults.
Settings current_backend();

/// Sets the process-wide members, touching only those that differ.
void apply_backend(const Settings& settings);

/// Whether the program has chosen the precision of CUDA matrix products itself.
bool matmul_precision_is_set();

}  // namespace autotrainer

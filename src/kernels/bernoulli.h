#pragma once

#include <string>

namespace autotrainer {

/// Has `bernoulli_`, and so every kind of dropout, run torch's CPU generator in blocks with vector
/// instructions. The masks, and every later random number, stay the same bit for bit.
void enable_fast_dropout(bool on);
bool fast_dropout_enabled();

/// Why it would do nothing with this build of torch; empty if it works.
std::string fast_dropout_obstacle();

}  // namespace autotrainer

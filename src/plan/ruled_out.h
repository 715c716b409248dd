#pragma once

// Lets a replay rule out the techniques that the environment of its first run did.

#include "autotrainer/plan/technique_filter.h"

namespace autotrainer {

/// Returns the keys of the registered techniques that are ruled out now.
TechniqueFilter::Keys techniques_ruled_out();

/// While it lives, this thread's filters also rule out these keys. Unknown ones are ignored.
class RuledOut {
 public:
  explicit RuledOut(const TechniqueFilter::Keys& keys);
  ~RuledOut();
  RuledOut(const RuledOut&) = delete;
  RuledOut& operator=(const RuledOut&) = delete;

 private:
  TechniqueFilter::Keys before_;
};

}  // namespace autotrainer

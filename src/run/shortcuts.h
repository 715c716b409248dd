#pragma once

// Works out which speed-ups a run took without measuring, so that it can name them.

#include "autotrainer/plan/settings.h"
#include "autotrainer/recipe/recipe.h"

#pragma GCC visibility push(default)
namespace autotrainer {

/// Returns the shortcuts of a run whose loader has the settings `used` instead of `given`.
inline Shortcuts shortcuts_of(const LoaderSettings& given, const LoaderSettings& used, bool fused) {
  const bool native = used.native && !given.native;
  return {.native_loader = native,
          .fused_optimizer = fused,
          .fresh_workers = given.persistent && !used.persistent && (!native || used.workers > 0)};
}

}  // namespace autotrainer
#pragma GCC visibility pop

// Reports the library, torch and CUDA versions that CMake passes in as macros.

#include "autotrainer/base/build.h"

namespace autotrainer {

Build this_build() {
  return {.version = AUTOTRAINER_VERSION,
          .torch = AUTOTRAINER_TORCH_VERSION,
          .cuda = AUTOTRAINER_CUDA_VERSION};
}

}  // namespace autotrainer

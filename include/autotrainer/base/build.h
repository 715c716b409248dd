#pragma once

#include <string>

namespace autotrainer {

/// What this copy of the library was compiled for.
struct Build {
  std::string version;
  std::string torch;  ///< "2.9.1"; empty when built without torch.
  std::string cuda;   ///< That torch's CUDA version if our CUDA code is linked, else empty.
};

Build this_build();

}  // namespace autotrainer

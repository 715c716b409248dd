#pragma once

// Describes the versions that this copy of the library was compiled with.

#include <string>

#pragma GCC visibility push(default)
namespace autotrainer {

/// The versions that this copy of the library was compiled for.
struct Build {
  std::string version;
  std::string torch;  ///< The torch version, as "2.9.1"; empty if built without torch.
  std::string cuda;   ///< That torch's CUDA version if our CUDA code is linked, else empty.
};

Build this_build();

}  // namespace autotrainer
#pragma GCC visibility pop

#pragma once

// The Python module that `tune-loader --apply` writes, which makes loaders as the winner does.

#include <string>

#include "search/loader_report.h"

#pragma GCC visibility push(default)
namespace autotrainer {

inline constexpr const char* kLoaderModule = "autotrainer_apply.py";

/// Returns the module's source.
std::string loader_module_for(const LoaderReport& report);

/// Throws if the working folder has a file of that name which `--apply` did not write.
void require_loader_module_is_ours();

}  // namespace autotrainer
#pragma GCC visibility pop

#pragma once

// Declares helpers for this host's scratch folder, programs on the PATH and memory allocator.

#include <cstdint>
#include <filesystem>
#include <string>

#include "autotrainer/base/environment.h"

#pragma GCC visibility push(default)
namespace autotrainer {

/// Returns the scratch folder, made private to this user: `$TMPDIR/autotrainer`, with `-<job id>`
/// under SLURM. If another user owns that name, ours ends in `-u<user id>`.
std::filesystem::path node_scratch(const Environment& environment = Environment::current());

struct Scratch {
  std::filesystem::path path = {};
  std::string error = {};       ///< The reason that the folder cannot be written, or empty.
  std::string network_fs = {};  ///< The network file system, such as "NFS"; empty for a local disk.
  std::int64_t free_bytes = 0;
};

Scratch probe_scratch(const Environment& environment = Environment::current());

/// Returns the executable that a shell would run for `name`, or an empty string if there is none.
std::string find_program(const std::string& name,
                         const Environment& environment = Environment::current());

/// Returns the C++ compiler that torch.compile would call ($CXX, else g++), or an empty string.
std::string find_compiler(const Environment& environment = Environment::current());

/// Makes malloc return large freed blocks to the system, now and from now on. It otherwise keeps
/// them, and the memory that sharding saves would not leave the process.
void return_freed_memory();

}  // namespace autotrainer
#pragma GCC visibility pop

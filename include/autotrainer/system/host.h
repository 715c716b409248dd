#pragma once

#include <cstdint>
#include <filesystem>
#include <string>

#include "autotrainer/base/environment.h"

namespace autotrainer {

/// `$TMPDIR/autotrainer`, with `-<job id>` under SLURM, made private to this user. If another
/// user owns that name, ours ends in `-u<user id>`.
std::filesystem::path node_scratch(const Environment& environment = Environment::current());

struct Scratch {
  std::filesystem::path path = {};
  std::string error = {};       ///< Why it cannot be written, if so.
  std::string network_fs = {};  ///< "NFS", "Lustre"; empty for a local disk.
  std::int64_t free_bytes = 0;
};

Scratch probe_scratch(const Environment& environment = Environment::current());

/// The executable that a shell would run for `name`; empty if there is none.
std::string find_program(const std::string& name,
                         const Environment& environment = Environment::current());

/// The C++ compiler that torch.compile would call ($CXX, else g++); empty if there is none.
std::string find_compiler(const Environment& environment = Environment::current());

/// Has malloc hand large blocks back to the system when they are freed, now and from now on. It
/// otherwise keeps them, and what sharding saves would not leave the process.
void return_freed_memory();

}  // namespace autotrainer

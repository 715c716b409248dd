#pragma once

// Declares the probes from which `detect` builds its description of the machine. Most take the
// place to read from, so that tests can point them at fixtures.

#include <filesystem>
#include <functional>
#include <istream>

#include "autotrainer/base/environment.h"
#include "autotrainer/system/machine.h"

#pragma GCC visibility push(default)
namespace autotrainer {

struct CgroupLimits {
  std::optional<double> cores;
  std::optional<std::int64_t> memory_bytes;
};

/// Returns the tightest limits on this process's cgroup and its ancestors, in cgroup v1 or v2.
CgroupLimits probe_cgroups(const std::filesystem::path& root = "/");

/// Fills in core counts and physical memory.
void probe_topology(Machine& machine);

/// Runs `work`, and the processes that it starts, bound to `cpus`. An empty list binds nothing.
void with_cpus(const Cpus& cpus, const std::function<void()>& work);

/// Fills in the model and the instruction sets from /proc/cpuinfo.
void read_cpuinfo(std::istream& cpuinfo, Cpu& cpu);

/// Fills in the driver and the visible GPUs.
void probe_gpus(Machine& machine, const Environment& environment,
                const std::string& library = "libnvidia-ml.so.1");

}  // namespace autotrainer
#pragma GCC visibility pop

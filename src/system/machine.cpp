// Combines the probes of the CPU, cgroups, shared memory and GPUs into one description of the
// machine.

#include "autotrainer/system/machine.h"

#include <algorithm>
#include <fstream>

#include "system/probes.h"

namespace autotrainer {
namespace {

std::int64_t free_shared_memory() {
  std::error_code error;
  const auto space = std::filesystem::space("/dev/shm", error);
  return error ? 0 : static_cast<std::int64_t>(space.available);
}

}  // namespace

Machine detect() {
  Machine machine;
  probe_topology(machine);
  std::ifstream cpuinfo("/proc/cpuinfo");
  read_cpuinfo(cpuinfo, machine.cpu);
  const auto limits = probe_cgroups();
  machine.cpu.quota = limits.cores;
  machine.memory_bytes =
      std::min(machine.memory_bytes, limits.memory_bytes.value_or(machine.memory_bytes));
  machine.shared_memory_bytes = free_shared_memory();
  probe_gpus(machine, Environment::current());
  return machine;
}

}  // namespace autotrainer

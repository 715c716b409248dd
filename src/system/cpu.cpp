// Detects the CPU's topology with hwloc and its features from /proc/cpuinfo, and binds work to
// cores.

#include <hwloc.h>

#include <algorithm>
#include <array>
#include <memory>
#include <set>
#include <stdexcept>
#include <utility>

#include "base/text.h"
#include "system/probes.h"

namespace autotrainer {
namespace {

using Topology = std::unique_ptr<hwloc_topology, decltype(&hwloc_topology_destroy)>;
using CpuSet = std::unique_ptr<hwloc_bitmap_s, decltype(&hwloc_bitmap_free)>;

Topology load_topology() {
  hwloc_topology_t raw = nullptr;
  if (hwloc_topology_init(&raw) == 0) {
    Topology topology(raw, hwloc_topology_destroy);
#if HWLOC_API_VERSION >= 0x00020500
    // Without this flag, discovery moves this thread over every core, which is slow on a large
    // machine.
    hwloc_topology_set_flags(raw, HWLOC_TOPOLOGY_FLAG_DONT_CHANGE_BINDING);
#endif
    if (hwloc_topology_load(raw) == 0) {
      return topology;
    }
  }
  throw std::runtime_error(
      "hwloc cannot read the CPU topology. Check that /sys is mounted and that the HWLOC_ "
      "variables are unset or valid.");
}

CpuSet usable_cpus(hwloc_topology_t topology) {
  CpuSet cpus(hwloc_bitmap_alloc(), hwloc_bitmap_free);
  if (hwloc_get_cpubind(topology, cpus.get(), HWLOC_CPUBIND_PROCESS) != 0) {
    hwloc_bitmap_fill(cpus.get());
  }
  hwloc_bitmap_and(cpus.get(), cpus.get(), hwloc_topology_get_allowed_cpuset(topology));
  return cpus;
}

int count_touching(hwloc_topology_t topology, hwloc_obj_type_t type, hwloc_const_cpuset_t cpus) {
  int count = 0;
  for (auto* object = hwloc_get_next_obj_by_type(topology, type, nullptr); object != nullptr;
       object = object->next_cousin) {
    count += hwloc_bitmap_intersects(object->cpuset, cpus);
  }
  return count;
}

std::vector<Cpus> list_cores(hwloc_topology_t topology, hwloc_const_cpuset_t cpus) {
  std::vector<Cpus> cores;
  hwloc_obj_t last_core = nullptr;
  for (auto* thread = hwloc_get_obj_by_type(topology, HWLOC_OBJ_PU, 0); thread != nullptr;
       thread = thread->next_cousin) {
    if (hwloc_bitmap_isset(cpus, thread->os_index) != 0) {
      auto* core = hwloc_get_ancestor_obj_by_type(topology, HWLOC_OBJ_CORE, thread);
      if (std::exchange(last_core, core) != core || core == nullptr) {
        cores.emplace_back();
      }
      cores.back().push_back(static_cast<int>(thread->os_index));
    }
  }
  return cores;
}

void read_flags(const std::string& line, Cpu& cpu) {
  constexpr std::array<std::pair<const char*, const char*>, 5> kWidestFirst = {
      {{"avx512f", "avx512"}, {"avx2", "avx2"}, {"avx", "avx"}, {"sve", "sve"}, {"asimd", "neon"}}};
  const auto words = split(line, ' ');
  const std::set<std::string> flags(words.begin(), words.end());
  const auto* widest =
      std::ranges::find_if(kWidestFirst, [&](auto& isa) { return flags.contains(isa.first); });
  cpu.vector_isa = widest == kWidestFirst.end() ? "" : widest->second;
  cpu.bf16 = flags.contains("avx512_bf16") || flags.contains("amx_bf16") || flags.contains("bf16");
}

}  // namespace

void probe_topology(Machine& machine) {
  const auto topology = load_topology();
  const auto cpus = usable_cpus(topology.get());
  const auto count = [&](auto type) { return count_touching(topology.get(), type, cpus.get()); };
  machine.cpu.logical = std::max(1, count(HWLOC_OBJ_PU));
  machine.cpu.cores = list_cores(topology.get(), cpus.get());
  machine.cpu.physical = std::max(1, static_cast<int>(machine.cpu.cores.size()));
  machine.cpu.numa_nodes = std::max(1, count(HWLOC_OBJ_NUMANODE));
  machine.memory_bytes =
      static_cast<std::int64_t>(hwloc_get_root_obj(topology.get())->total_memory);
}

void with_cpus(const Cpus& cpus, const std::function<void()>& work) {
  if (cpus.empty()) {
    work();
    return;
  }
  static const auto topology = load_topology();
  const CpuSet set(hwloc_bitmap_alloc(), hwloc_bitmap_free);
  for (const int cpu : cpus) {
    hwloc_bitmap_set(set.get(), cpu);
  }
  const auto unbind = [](hwloc_bitmap_s* before) {
    hwloc_set_cpubind(topology.get(), before, HWLOC_CPUBIND_THREAD);
    hwloc_bitmap_free(before);
  };
  const std::unique_ptr<hwloc_bitmap_s, decltype(unbind)> before(hwloc_bitmap_alloc());
  hwloc_get_cpubind(topology.get(), before.get(), HWLOC_CPUBIND_THREAD);
  // A failure is ignored: where a sandbox forbids binding, the work is only slower.
  hwloc_set_cpubind(topology.get(), set.get(), HWLOC_CPUBIND_THREAD);
  work();
}

void read_cpuinfo(std::istream& cpuinfo, Cpu& cpu) {
  // The first processor's block is enough, and Linux is slow to produce the others.
  for (std::string line; std::getline(cpuinfo, line) && !line.empty();) {
    const auto colon = line.find(':');
    const auto key = trim(line.substr(0, colon));
    const auto value = colon == std::string::npos ? "" : trim(line.substr(colon + 1));
    if (key == "model name") {
      cpu.model = value;
    } else if (key == "CPU part" && cpu.model.empty()) {
      cpu.model = "Arm part " + value;
    } else if (key == "flags" || key == "Features") {
      read_flags(value, cpu);
    }
  }
}

}  // namespace autotrainer

#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

namespace autotrainer {

/// Hardware threads, by the numbers that the kernel gives them.
using Cpus = std::vector<int>;

struct Cpu {
  std::string model = {};
  int logical = 1;   ///< Hardware threads that this process may run on.
  int physical = 1;  ///< The cores that those threads belong to.
  int numa_nodes = 1;
  std::optional<double> quota = {};  ///< The cgroup's limit, in cores.
  std::string vector_isa = {};       ///< The widest: "avx512", "avx2", "sve", "neon" or none.
  bool bf16 = false;                 ///< Whether it multiplies bf16 in hardware.
  std::vector<Cpus> cores = {};      ///< The physical cores, with neighbours side by side.
};

struct Gpu {
  std::string name = {};
  std::string uuid = {};
  int capability = 0;  ///< Compute capability times ten: 75, 80, 120.
  std::int64_t memory_bytes = 0;
  Cpus near = {};  ///< The hardware threads on its socket; empty if that is unknown.
};

struct Driver {
  std::string version = {};  ///< Empty when there is no NVIDIA driver.
  int cuda = 0;              ///< The newest CUDA that it runs: 12040 for 12.4.
  std::string error = {};    ///< Why an installed driver did not answer.
  int installed_gpus = 0;    ///< Before CUDA_VISIBLE_DEVICES hides any.
};

struct Machine {
  Cpu cpu = {};
  std::int64_t memory_bytes = 0;         ///< Physical memory, or the cgroup's limit if lower.
  std::int64_t shared_memory_bytes = 0;  ///< Free in /dev/shm.
  std::vector<Gpu> gpus = {};            ///< Those that CUDA_VISIBLE_DEVICES lets us see.
  Driver driver = {};
};

/// What this process may use of the machine. Creates no CUDA context.
Machine detect();

}  // namespace autotrainer

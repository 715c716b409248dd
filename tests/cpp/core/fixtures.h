#pragma once

// Machines and a model as the planner sees them, for tests that need neither to exist.

#include "autotrainer/plan/traits.h"
#include "autotrainer/system/machine.h"

constexpr std::int64_t kMiB = std::int64_t{1} << 20;
constexpr std::int64_t kGiB = std::int64_t{1} << 30;

inline autotrainer::Machine cpu_machine() {
  return {.cpu = {.model = "EPYC", .logical = 16, .physical = 8, .vector_isa = "avx2"},
          .memory_bytes = 64 * kGiB,
          .shared_memory_bytes = 32 * kGiB};
}

inline autotrainer::Machine gpu_machine(int capability) {
  auto machine = cpu_machine();
  machine.gpus = {{.name = "GPU", .capability = capability, .memory_bytes = 16 * kGiB}};
  machine.driver = {.version = "550.54", .cuda = 12040, .installed_gpus = 1};
  return machine;
}

inline autotrainer::Traits conv_net_traits(std::optional<int> gpu) {
  return {.current = {.threads = 8},
          .gpu = gpu,
          .layers = 50,
          .convolutions = true,
          .image_weights = true,
          .obstacles = {{"fused_optimizer", ""}, {"compile", ""}},
          .loader = autotrainer::LoaderTraits{.batch_bytes = 16 * kMiB}};
}

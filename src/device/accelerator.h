#pragma once

#include <c10/core/Device.h>

#include "autotrainer/device/layout.h"
#include "autotrainer/plan/traits.h"
#include "autotrainer/system/job.h"
#include "autotrainer/system/machine.h"

namespace autotrainer {

/// The GPUs that torch can use. Creates no CUDA context.
int usable_gpus();

/// `detect()`, with as many GPUs as torch can use.
Machine usable_machine();

/// The device of the first parameter that is not on the CPU, else the current GPU, else the CPU.
/// Among several ranks, the first GPU gives way to the rank's own.
c10::Device training_device(const NamedTensors& parameters, const Job& job);

/// Whether a model's tensors all lie on one other device. A model that is split stays as it is.
bool must_move(const std::vector<at::Tensor>& tensors, c10::Device device);

/// Waits for the device's queued work.
void synchronize(c10::Device device);

/// Returns cached device memory, so that one trial's leftovers do not starve the next.
void release_cached_memory(c10::Device device);

/// What the parameters and the process's own flags say about a workload on `device`.
Traits inspect(const NamedTensors& parameters, c10::Device device);

/// Why ATen's fused optimizer kernels cannot update these; empty if they can.
std::string fusion_obstacle(const std::vector<at::Tensor>& parameters);

}  // namespace autotrainer

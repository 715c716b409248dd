#pragma once

// Declares the factories of the Gloo and NCCL back ends of a process group.

#include <chrono>
#include <torch/csrc/distributed/c10d/Backend.hpp>
#include <torch/csrc/distributed/c10d/Store.hpp>

#include "autotrainer/system/job.h"

namespace autotrainer {

using Backend = c10::intrusive_ptr<c10d::Backend>;

Backend make_gloo(const c10::intrusive_ptr<c10d::Store>& store, const Job& job);

/// Returns an NCCL back end. Throws if this build has no NCCL, saying how to get it.
Backend make_nccl(const c10::intrusive_ptr<c10d::Store>& store, const Job& job);

}  // namespace autotrainer

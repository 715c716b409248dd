// Creates the NCCL back end, which carries collectives on GPU tensors. This file is compiled only
// in builds with NCCL.

#define USE_C10D_NCCL
#if __has_include(<torch/csrc/distributed/c10d/ProcessGroupNCCL.hpp>)
#include <torch/csrc/distributed/c10d/ProcessGroupNCCL.hpp>
using Nccl = c10d::ProcessGroupNCCL;
#else
#include <torch/csrc/distributed/c10d/nccl2/ProcessGroupNCCL.hpp>
using Nccl = c10d::nccl2::ProcessGroupNCCL;
#endif

#include "parallel/backends.h"

namespace autotrainer {

Backend make_nccl(const c10::intrusive_ptr<c10d::Store>& store, const Job& job) {
  auto options = Nccl::Options::create();
  options->timeout = std::chrono::seconds(job.timeout_seconds);
  return c10::make_intrusive<Nccl>(store, job.rank, job.world_size, options);
}

}  // namespace autotrainer

// Stands in for the NCCL back end in builds without NCCL, and throws an error that says how to get
// it.

#include <stdexcept>

#include "parallel/backends.h"

namespace autotrainer {

Backend make_nccl(const c10::intrusive_ptr<c10d::Store>& /*store*/, const Job& /*job*/) {
  throw std::runtime_error(
      "Several GPUs need NCCL, and autotrainer was built without it. Rebuild it with a CUDA "
      "toolkit and nccl.h at hand, or set CUDA_VISIBLE_DEVICES= to train on the CPU.");
}

}  // namespace autotrainer

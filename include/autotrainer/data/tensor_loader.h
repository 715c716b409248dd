#pragma once

#include "autotrainer/data/loader.h"

#pragma GCC visibility push(default)
namespace autotrainer {

/// Loads batches from in-memory tensors, gathering each batch in one operation.
class TensorLoader : public Loader {
 public:
  /// Shares the tensors without copying them. `targets` may be undefined.
  TensorLoader(const at::Tensor& inputs, const at::Tensor& targets, const LoaderOptions& options);
};

}  // namespace autotrainer
#pragma GCC visibility pop

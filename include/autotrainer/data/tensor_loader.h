#pragma once

#include "autotrainer/data/loader.h"

namespace autotrainer {

/// Batches of in-memory tensors, each gathered at once.
class TensorLoader : public Loader {
 public:
  /// `targets` may be undefined. The tensors are shared, not copied.
  TensorLoader(const at::Tensor& inputs, const at::Tensor& targets, const LoaderOptions& options);
};

}  // namespace autotrainer

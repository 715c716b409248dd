// Defines the Python module autotrainer._torch.

#include "module.h"

PYBIND11_MODULE(_torch, module) {
  namespace bindings = autotrainer::bindings;
  module.doc() = "The part of libautotrainer that works on tensors.";
  pybind11::module_::import("autotrainer._core");
  bindings::bind_device(module);
  bindings::bind_fused_step(module);
  bindings::bind_marks(module);
  bindings::bind_snapshots(module);
  bindings::bind_layout_pass(module);
  bindings::bind_data(module);
  bindings::bind_collate(module);
  bindings::bind_image_steps(module);
  bindings::bind_image(module);
  bindings::bind_image_jobs(module);
  bindings::bind_parallel(module);
  bindings::bind_train(module);
  bindings::bind_monitor(module);
}

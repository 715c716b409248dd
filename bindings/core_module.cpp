// Defines the Python module autotrainer._core.

#include "module.h"

PYBIND11_MODULE(_core, module) {
  namespace bindings = autotrainer::bindings;
  module.doc() = "The part of libautotrainer that needs no torch.";
  bindings::bind_base(module);
  bindings::bind_system(module);
  bindings::bind_plan(module);
  bindings::bind_techniques(module);
  bindings::bind_launch(module);
  bindings::bind_search(module);
  bindings::bind_live(module);
  bindings::bind_loader_search(module);
  bindings::bind_recipe(module);
  bindings::bind_epoch_loop(module);
  bindings::bind_runs(module);
  bindings::bind_run_sequence(module);
}

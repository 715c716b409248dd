#pragma once

// What all binding files share: helpers for plain structs, and each file's entry point.

#include <pybind11/functional.h>
#include <pybind11/operators.h>
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>
#include <pybind11/stl/filesystem.h>

namespace autotrainer::bindings {

namespace py = pybind11;

/// Binds a plain struct that Python builds from keywords, as C++ does from designated initializers.
template <typename T, typename... Options>
py::class_<T, Options...> plain_struct(py::module_& module, const char* name) {
  py::class_<T, Options...> type(module, name);
  type.def(py::init([](const py::kwargs& members) {
    T value{};
    const auto view = py::cast(&value, py::return_value_policy::reference);
    for (const auto& [member, given] : members) {
      py::setattr(view, member, given);
    }
    return value;
  }));
  return type;
}

/// Lets Python's `copy` handle a result, which owns all that it holds.
template <typename T, typename... Bases>
py::class_<T, Bases...> copyable(py::class_<T, Bases...> type) {
  type.def("__copy__", [](const T& self) { return self; });
  type.def("__deepcopy__", [](const T& self, const py::dict& /*memo*/) { return self; });
  return type;
}

void bind_base(py::module_& module);
void bind_system(py::module_& module);
void bind_plan(py::module_& module);
void bind_techniques(py::module_& module);
void bind_launch(py::module_& module);
void bind_search(py::module_& module);
void bind_live(py::module_& module);
void bind_loader_search(py::module_& module);
void bind_recipe(py::module_& module);
void bind_epoch_loop(py::module_& module);
void bind_runs(py::module_& module);
void bind_run_sequence(py::module_& module);

void bind_device(py::module_& module);
void bind_fused_step(py::module_& module);
void bind_marks(py::module_& module);
void bind_layout_pass(py::module_& module);
void bind_data(py::module_& module);
void bind_collate(py::module_& module);
void bind_image_steps(py::module_& module);
void bind_image(py::module_& module);
void bind_image_jobs(py::module_& module);
void bind_snapshots(py::module_& module);
void bind_parallel(py::module_& module);
void bind_train(py::module_& module);
void bind_monitor(py::module_& module);

}  // namespace autotrainer::bindings

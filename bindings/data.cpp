// Exposes batch gathering, augmentation and the data checks to Python.

#include "autotrainer/data/augment.h"
#include "autotrainer/data/checks.h"
#include "autotrainer/data/gather.h"
#include "data/data_sums.h"
#include "tensors.h"

namespace autotrainer::bindings {

void bind_data(py::module_& module) {
  py::class_<Gather>(module, "Gather")
      .def(py::init<std::vector<at::Tensor>, std::vector<Indices>, bool>())
      .def("__call__", &Gather::operator(), py::call_guard<py::gil_scoped_release>());
  module.def("augment_batch", augment_batch, py::call_guard<py::gil_scoped_release>());
  module.def("check_data", [](const std::optional<at::Tensor>& inputs,
                              const std::optional<at::Tensor>& targets, std::string_view loss) {
    return check_data(inputs.value_or(at::Tensor()), targets.value_or(at::Tensor()), loss);
  });
  module.def("hash_rows", hash_rows);
  module.def("chance_of_equal_rows", chance_of_equal_rows);
  module.def("add_values", add_values);
  module.def("check_overlap", check_overlap);
  module.def("rows_to_check", rows_to_check);
  module.def("first_non_finite_row", first_non_finite_row);
  module.def("describe_values", describe_values);
}

}  // namespace autotrainer::bindings

#include "autotrainer/data/gather.h"
#include "tensors.h"

namespace autotrainer::bindings {

void bind_data(py::module_& module) {
  py::class_<Gather>(module, "Gather")
      .def(py::init<std::vector<at::Tensor>, std::vector<Indices>, bool>())
      .def("__call__", &Gather::operator(), py::call_guard<py::gil_scoped_release>());
}

}  // namespace autotrainer::bindings

// Exposes the rendezvous of ranks and the helpers of data-parallel training to Python.

#include "parallel/rendezvous.h"
#include "parallel/replica.h"
#include "tensors.h"

namespace autotrainer::bindings {

void bind_parallel(py::module_& module) {
  py::class_<StoreAddress>(module, "StoreAddress")
      .def_readonly("host", &StoreAddress::host)
      .def_readonly("port", &StoreAddress::port)
      .def_readonly("prefix", &StoreAddress::prefix);
  module.def("rendezvous", [](const Job& job, const Log& log) {
    return rendezvous(job, log, [] {
      {
        const py::gil_scoped_release let_other_threads_run;
      }
      if (PyErr_CheckSignals() != 0) {
        throw py::error_already_set();
      }
    });
  });

  py::class_<BackwardWatch>(module, "BackwardWatch")
      .def(py::init<const std::vector<at::Tensor>&, std::function<void()>>());
  module.def("average_gradients", average_gradients, py::call_guard<py::gil_scoped_release>());
  py::class_<BufferMessage>(module, "BufferMessage")
      .def(py::init<const std::vector<at::Tensor>&>())
      .def_property_readonly("bytes", &BufferMessage::bytes)
      .def("deliver", &BufferMessage::deliver);
}

}  // namespace autotrainer::bindings

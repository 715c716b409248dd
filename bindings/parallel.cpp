#include "autotrainer/parallel/rendezvous.h"
#include "tensors.h"

namespace autotrainer::bindings {

void bind_parallel(py::module_& module) {
  py::class_<Meeting>(module, "Meeting")
      .def_readonly("host", &Meeting::host)
      .def_readonly("port", &Meeting::port)
      .def_readonly("prefix", &Meeting::prefix);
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
}

}  // namespace autotrainer::bindings

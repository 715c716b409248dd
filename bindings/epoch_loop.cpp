// Binds checkpoints, the signals that stop a run, and the errors of the epoch loop.

#include "autotrainer/run/epoch_loop.h"

#include "autotrainer/system/preempt.h"
#include "module.h"

namespace autotrainer::bindings {
namespace {

/// A preempt::Watch for Python's `with`, which does nothing unless it is wanted.
class SignalWatch {
 public:
  explicit SignalWatch(bool wanted) : wanted_(wanted) {}

  void begin() {
    if (wanted_) {
      watch_.emplace();
    }
  }
  void end() { watch_.reset(); }

 private:
  bool wanted_;
  std::optional<preempt::Watch> watch_;
};

void bind_checkpoints(py::module_& module) {
  plain_struct<Position>(module, "Position")
      .def_readonly("epoch", &Position::epoch)
      .def_readonly("step", &Position::step)
      .def_readonly("losses", &Position::losses)
      .def_readonly("scores", &Position::scores);
  py::class_<Saved>(module, "Saved")
      .def_readonly("position", &Saved::position)
      .def_readonly("file", &Saved::file)
      .def_readonly("payload_bytes", &Saved::payload_bytes)
      .def_property_readonly("shards", [](const Saved& self) {
        return self.shards.empty() ? std::nullopt : std::optional(self.shards);
      });
  py::class_<Checkpoints>(module, "Checkpoints")
      .def(py::init<const std::filesystem::path&, Identity, Peers, Log>())
      .def("load", &Checkpoints::load)
      .def("save", &Checkpoints::save);
  module.def("require_same", require_same);
}

void bind_preempt(py::module_& module) {
  // A SystemExit, so that a script's `except Exception` lets it pass. Its text is the status.
  const py::handle preempted = PyErr_NewExceptionWithDoc(
      "autotrainer.Preempted", "A run has saved itself and stopped, with exit status 75.",
      PyExc_SystemExit, nullptr);
  module.attr("Preempted") = preempted;
  py::register_local_exception_translator([](std::exception_ptr thrown) {
    try {
      std::rethrow_exception(std::move(thrown));
    } catch (const Preempted&) {
      py::set_error(py::module_::import("autotrainer._core").attr("Preempted"),
                    py::int_(Preempted::kExitStatus));
    }
  });
  module.def("watch_signals", preempt::watch);
  module.def("restore_signals", py::overload_cast<>(preempt::restore));
  module.def("preempted", preempt::preempted);
  module.def("reset_preempted", preempt::reset);
  module.def("stop_preempted", preempt::stop);
  py::class_<SignalWatch>(module, "SignalWatch")
      .def(py::init<bool>())
      .def("__enter__", &SignalWatch::begin)
      .def("__exit__", [](SignalWatch& self, const py::args& /*error*/) { self.end(); });
}

}  // namespace

void bind_epoch_loop(py::module_& module) {
  bind_checkpoints(module);
  bind_preempt(module);
  py::register_local_exception<NotFinite>(module, "NotFinite", PyExc_RuntimeError);
  module.attr("RUNGS") = kRungs;
}

}  // namespace autotrainer::bindings

#include "autotrainer/run/epoch_loop.h"

#include "autotrainer/system/preempt.h"
#include "python_learner.h"

namespace autotrainer::bindings {
namespace {

void bind_checkpoints(py::module_& module) {
  plain_struct<Position>(module, "Position")
      .def_readonly("epoch", &Position::epoch)
      .def_readonly("step", &Position::step)
      .def_readonly("losses", &Position::losses)
      .def_readonly("scores", &Position::scores);
  py::class_<Saved>(module, "Saved")
      .def_readonly("params", &Saved::params)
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
  module.def("restore_signals", py::overload_cast<const std::vector<int>&>(preempt::restore));
  module.def("preempted", preempt::preempted);
  module.def("reset_preempted", preempt::reset);
  module.def("stop_preempted", preempt::stop);
}

}  // namespace

void bind_epoch_loop(py::module_& module) {
  bind_checkpoints(module);
  bind_preempt(module);
  py::register_local_exception<NotFinite>(module, "NotFinite", PyExc_RuntimeError);
  plain_struct<LoopOptions>(module, "LoopOptions")
      .def_readwrite("recipe", &LoopOptions::recipe)
      .def_readwrite("params", &LoopOptions::params)
      .def_readwrite("steps_per_epoch", &LoopOptions::steps_per_epoch)
      .def_readwrite("metric", &LoopOptions::metric)
      .def_property(
          "direction", [](const LoopOptions& self) { return name_of(self.direction); },
          [](LoopOptions& self, std::string_view name) { self.direction = direction_of("", name); })
      .def_readwrite("patience", &LoopOptions::patience)
      .def_readwrite("min_delta", &LoopOptions::min_delta)
      .def_readwrite("at_rung", &LoopOptions::at_rung)
      .def_readwrite("should_stop", &LoopOptions::should_stop)
      .def_readwrite("after_epoch", &LoopOptions::after_epoch)
      .def_readwrite("progress_bar", &LoopOptions::progress_bar)
      .def("validate", py::overload_cast<const LoopOptions&>(validate));
  module.def("run_epochs", [](py::object learner, LoopOptions options, Checkpoints* checkpoints,
                              const Position& start, const Peers& peers, const Log& log) {
    PythonLearner adapter(std::move(learner));
    options.checkpoints = checkpoints;
    return run_epochs(adapter, options, start, peers, log);
  });
  module.def("diverged", diverged);
  module.attr("RUNGS") = kRungs;
}

}  // namespace autotrainer::bindings

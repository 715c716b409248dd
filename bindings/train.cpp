// Binds losses, metrics, snapshots and the checks of a trial for Python.

#include "autotrainer/train/loss.h"
#include "autotrainer/train/metrics.h"
#include "autotrainer/train/objective.h"
#include "autotrainer/train/pins.h"
#include "autotrainer/train/step.h"
#include "speed/probe.h"
#include "speed/snapshot.h"
#include "tensors.h"
#include "train/loss_terms.h"
#include "train/modes.h"
#include "train/weighing.h"

namespace autotrainer::bindings {
namespace {

using MaybeTensors = std::vector<std::pair<std::string, std::optional<at::Tensor>>>;

NamedTensors named(const MaybeTensors& tensors) {
  NamedTensors plain;
  for (const auto& [name, tensor] : tensors) {
    plain.emplace_back(name, tensor.value_or(at::Tensor()));
  }
  return plain;
}

void bind_weighing(py::module_& module) {
  py::class_<Contribution>(module, "Contribution")
      .def(py::init())
      .def_readonly("weight", &Contribution::weight)
      .def_readonly("is_sum", &Contribution::is_sum)
      .def_readonly("is_known", &Contribution::is_known)
      .def_readonly("doubt", &Contribution::doubt)
      .def_readonly("note", &Contribution::note);
  py::class_<TargetCounter>(module, "TargetCounter")
      .def(py::init())
      .def("count", &TargetCounter::count);
  py::class_<Weighing::Factors>(module, "Factors")
      .def_readonly("earlier", &Weighing::Factors::earlier)
      .def_readonly("loss", &Weighing::Factors::loss);
  py::class_<Weighing>(module, "Weighing")
      .def(py::init())
      .def("add", &Weighing::add)
      .def("join", &Weighing::join)
      .def("finish", &Weighing::finish);
  module.def("check_weighing", check_weighing);
  module.def("weighted", weighted);
  module.def("check_trained", check_trained);
}

void bind_probes(py::module_& module) {
  const auto without_gil = py::call_guard<py::gil_scoped_release>();
  py::class_<Snapshot>(module, "Snapshot")
      .def(py::init<const std::vector<at::Tensor>&>())
      .def("set_gradients_aside", &Snapshot::set_gradients_aside)
      .def("restore", &Snapshot::restore, without_gil)
      .def("drew_random_numbers", &Snapshot::drew_random_numbers);

  module.def("room_for_optimizer", room_for_optimizer);
  module.def("perturb", perturb, without_gil);
  module.def(
      "fingerprint",
      [](double loss, const NamedTensors& parameters, double scale, bool drew_random_numbers) {
        return Fingerprint{.loss = loss,
                           .gradients = sketch_gradients(parameters, scale),
                           .drew_random_numbers = drew_random_numbers};
      },
      without_gil);
  module.def(
      "fingerprint_of",
      [](const MaybeTensors& gradients, const MaybeTensors& values, bool drew_random_numbers) {
        return Fingerprint{.gradients = sketch_values(named(gradients)),
                           .drew_random_numbers = drew_random_numbers,
                           .values = sketch_values(named(values))};
      },
      without_gil);
  module.attr("PROBE_LOSS_SCALE") = kProbeLossScale;
}

}  // namespace

void bind_train(py::module_& module) {
  bind_probes(module);
  bind_weighing(module);
  module.def("describe_kept", py::overload_cast<const std::vector<std::string>&>(describe_kept));
  const auto without_gil = py::call_guard<py::gil_scoped_release>();
  module.def(
      "default_loss",
      [](const at::Tensor& output, const std::optional<at::Tensor>& target) {
        return default_loss(output, target.value_or(at::Tensor()));
      },
      without_gil);
  module.def("check_accumulation", check_accumulation);

  py::class_<Objective>(module, "Objective")
      .def(py::init([](std::string_view name, bool probabilities, double delta, double smoothing) {
        return Objective{.kind = parse_loss(name),
                         .probabilities = probabilities,
                         .delta = delta,
                         .label_smoothing = smoothing};
      }))
      .def_property_readonly("name", [](const Objective& self) { return name_of(self.kind); })
      .def_property_readonly("classifies", &Objective::classifies)
      .def_readonly("probabilities", &Objective::probabilities)
      .def_readonly("delta", &Objective::delta)
      .def_readonly("label_smoothing", &Objective::label_smoothing)
      .def_readonly("reason", &Objective::reason)
      .def("__call__", &Objective::operator(), without_gil);
  module.def("infer_objective", [](const at::Tensor& output, const at::Tensor& target,
                                   const at::Tensor& targets, std::optional<std::string> name) {
    return infer_objective(output, target, targets,
                           name ? std::optional(parse_loss(*name)) : std::nullopt);
  });
  module.def("within_memory_of", within_memory_of);

  py::class_<Meter>(module, "Meter")
      .def(py::init([](std::string_view name) { return Meter(parse_metric(name)); }))
      .def_property_readonly("of_loss",
                             [](const Meter& self) { return self.metric() == Metric::loss; })
      .def("add", &Meter::add, without_gil)
      .def("add_loss", &Meter::add_loss, without_gil)
      .def("value", &Meter::value);
}

}  // namespace autotrainer::bindings

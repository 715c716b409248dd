// Binds what describes a run: its config, its card and its forecast.

#include "autotrainer/run/card.h"
#include "python_learner.h"
#include "run/config_choices.h"
#include "run/forecast.h"
#include "run/run_files.h"
#include "system/usage.h"

namespace autotrainer::bindings {
namespace {

namespace fs = std::filesystem;

void bind_config(py::module_& module) {
  using Config = TrainConfig;
  plain_struct<Config>(module, "TrainConfig")
      .def_readonly("epochs", &Config::epochs)
      .def_readwrite("batch_size", &Config::batch_size)
      .def_readonly("gradient_accumulation_steps", &Config::gradient_accumulation_steps)
      .def_readonly("max_grad_norm", &Config::max_grad_norm)
      .def_property(
          "fsdp", [](const Config& c) { return c.strategy == Strategy::fsdp; },
          [](Config& c, bool on) { c.strategy = on ? Strategy::fsdp : Strategy::ddp; })
      .def_property_readonly("deepspeed",
                             [](const Config& c) { return c.strategy == Strategy::deepspeed; })
      .def_property_readonly("gloo", [](const Config& c) { return c.backend == Transport::gloo; })
      .def_readonly("find_unused_parameters", &Config::find_unused_parameters)
      .def_property_readonly("mode", [](const Config& c) { return name_of(c.precision); })
      .def_property_readonly("static_scale",
                             [](const Config& c) { return c.loss_scale == LossScale::fixed; })
      .def_readonly("initial_scale", &Config::initial_scale)
      .def_readonly("save_optimizer_state", &Config::save_optimizer_state)
      .def_readonly("gradient_checkpointing", &Config::gradient_checkpointing)
      .def_readonly("activation_offload", &Config::activation_offload)
      .def("name_accumulated_norms", name_accumulated_norms)
      .def_property_readonly("changes_gradients", changes_gradients)
      .def("loader_settings", configured_loader)
      .def("deepspeed_json", deepspeed_json)
      .def("set", set_key)
      .def("unsaved", without_files)
      .def("with_backend", with_backend)
      .def("to_json", py::overload_cast<const Config&>(to_json));
  module.def("read_config", [](const std::optional<fs::path>& path) {
    return with_default_save_path(path ? read_config(*path) : Config());
  });
  module.def("resolve",
             [](const Config& config, const std::optional<Gpu>& gpu, int ranks, const Log& log) {
               return resolve(config, {.gpu = gpu, .ranks = ranks}, log);
             });
}

/// Converts a loss or metric, which Python gives by name, as a function or as None.
std::string name_in_card(const py::object& given) {
  if (py::isinstance<py::str>(given)) {
    return given.cast<std::string>();
  }
  return given.is_none() ? "" : Card::kFunction;
}

void bind_card(py::module_& module) {
  plain_struct<Card>(module, "Card")
      .def_readwrite("source", &Card::source)
      .def_readwrite("recipe", &Card::recipe)
      .def_readwrite("seed", &Card::seed)
      .def_readwrite("epochs", &Card::epochs)
      .def_readwrite("patience", &Card::patience)
      .def_readwrite("min_delta", &Card::min_delta)
      .def_property(
          "loss", [](const Card& self) { return self.loss; },
          [](Card& self, const py::object& given) { self.loss = name_in_card(given); })
      .def_property(
          "metric", [](const Card& self) { return self.metric; },
          [](Card& self, const py::object& given) { self.metric = name_in_card(given); })
      .def_readwrite("direction", &Card::direction)
      .def_readwrite("lr_scaling", &Card::lr_scaling)
      .def_readwrite("resumable", &Card::resumable)
      .def_readwrite("autotuned", &Card::autotuned)
      .def_readwrite("config", &Card::config)
      .def_readwrite("workload", &Card::workload)
      .def_readonly("ranks", &Card::ranks)
      .def_readonly("losses", &Card::losses)
      .def_readonly("scores", &Card::scores);
  py::class_<Reproduction>(module, "Reproduction")
      .def_readonly("exact", &Reproduction::exact)
      .def_readonly("differences", &Reproduction::differences)
      .def("__str__", &Reproduction::text);
  module.def("environment_of", environment_of);
  module.def("read_card", read_card);
  module.attr("A_FUNCTION") = Card::kFunction;
}

void bind_forecast(py::module_& module) {
  plain_struct<Footprint>(module, "Footprint")
      .def_readwrite("parameters", &Footprint::parameters)
      .def_readwrite("gradients", &Footprint::gradients)
      .def_readwrite("optimizer_state", &Footprint::optimizer_state)
      .def_readwrite("activations", &Footprint::activations)
      .def_readwrite("peak", &Footprint::peak)
      .def_readwrite("capacity", &Footprint::capacity)
      .def("measure_host", measure_host_memory)
      .def_readwrite("largest_unit", &Footprint::largest_unit);
  plain_struct<Measurement>(module, "Measurement")
      .def_readwrite("name", &Measurement::name)
      .def_readwrite("gpu", &Measurement::gpu)
      .def("count_steps", count_steps)
      .def("time_validation", time_validation)
      .def_readwrite("memory", &Measurement::memory)
      .def("time_steps", [](Measurement& self, py::object learner) {
        PythonLearner adapter(std::move(learner));
        time_steps(adapter, self);
      });
  plain_struct<ForecastOptions>(module, "ForecastOptions")
      .def_readwrite("epochs", &ForecastOptions::epochs)
      .def_readwrite("price", &ForecastOptions::price)
      .def_readwrite("gpu_memory", &ForecastOptions::gpu_memory)
      .def("validate", py::overload_cast<const ForecastOptions&>(validate));
  py::class_<Forecast>(module, "Forecast")
      .def(py::init(&forecast))
      .def("to_json", &Forecast::to_json)
      .def("__str__", &Forecast::text);
  module.def("resident_bytes", [] { return resident_memory().bytes; });
}

}  // namespace

void bind_runs(py::module_& module) {
  bind_config(module);
  bind_card(module);
  bind_forecast(module);
}

}  // namespace autotrainer::bindings

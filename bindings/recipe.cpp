// Binds recipes, search spaces, the direction of a metric, and the finders of a rate or batch size.

#include "autotrainer/monitor/summary.h"
#include "autotrainer/recipe/goal.h"
#include "autotrainer/recipe/pins.h"
#include "autotrainer/run/halving.h"
#include "module.h"
#include "recipe/metric_names.h"
#include "run/auto_recipe.h"
#include "run/shortcuts.h"

namespace autotrainer::bindings {
namespace {

void bind_recipes(py::module_& module) {
  plain_struct<Recipe>(module, "Recipe")
      .def_property(
          "optimizer", [](const Recipe& self) { return name_of(self.optimizer); },
          [](Recipe& self, std::string_view name) { self.optimizer = parse_optimizer(name); })
      .def_readwrite("lr", &Recipe::lr)
      .def_readwrite("weight_decay", &Recipe::weight_decay)
      .def_readwrite("batch_size", &Recipe::batch_size)
      .def_readwrite("grad_clip", &Recipe::grad_clip)
      .def_readwrite("epochs", &Recipe::epochs)
      .def_readwrite("label_smoothing", &Recipe::label_smoothing)
      .def_readwrite("aug_strength", &Recipe::aug_strength)
      .def("lr_factor", &Recipe::lr_factor);
  plain_struct<Problem>(module, "Problem")
      .def_readwrite("samples", &Problem::samples)
      .def_readwrite("batch_size", &Problem::batch_size)
      .def_readwrite("resizable", &Problem::resizable)
      .def_readwrite("classifies", &Problem::classifies)
      .def_readwrite("images", &Problem::images)
      .def_readwrite("scales_lr", &Problem::scales_lr);
  module.def("standard_recipe", standard_recipe);
  module.def("must_drop_last", must_drop_last);
  module.def("announce_shortcuts",
             [](const LoaderSettings& given, const LoaderSettings& used, bool fused,
                const Log& log) { announce(shortcuts_of(given, used, fused), log); });
  module.def("params_text", py::overload_cast<const Params&>(to_text));
  module.attr("SGD_MOMENTUM") = kSgdMomentum;
}

void bind_auto_recipe(py::module_& module) {
  plain_struct<AutoRequest>(module, "AutoRequest")
      .def_readwrite("epochs", &AutoRequest::epochs)
      .def_readwrite("lr", &AutoRequest::lr)
      .def_readwrite("weight_decay", &AutoRequest::weight_decay)
      .def_readwrite("sanity", &AutoRequest::sanity)
      .def("validate", py::overload_cast<const AutoRequest&>(validate))
      .def("choose_recipe", choose_auto_recipe)
      .def("adopt_optimizer", adopt_optimizer);
  module.def("announce_schedule", announce_schedule);
}

void bind_space(py::module_& module) {
  py::class_<Dimension>(module, "Dimension")
      .def(py::init([](std::string_view kind, double low, double high, std::vector<Value> choices) {
        return Dimension{
            .kind = parse_kind(kind), .low = low, .high = high, .choices = std::move(choices)};
      }))
      .def_property_readonly("kind", [](const Dimension& self) { return name_of(self.kind); })
      .def_readonly("low", &Dimension::low)
      .def_readonly("high", &Dimension::high)
      .def_readonly("choices", &Dimension::choices);
  module.def("validate_dimension",
             py::overload_cast<const std::string&, const Dimension&>(validate));
  module.def("validate_space", py::overload_cast<const Space&, const Problem&>(validate));
  module.def("space_text", py::overload_cast<const Space&>(to_text));
  module.def("default_space", default_space);
  module.def("plain_params", plain_params);
  module.def("standard_params", standard_params);
  module.def("widened", widened);
  module.def("check_search", check_search);
}

void bind_goal(py::module_& module) {
  module.def("direction_of", [](std::string_view metric, std::string_view direction) {
    return name_of(direction_of(metric, direction));
  });
  module.attr("METRICS") = kMetricNames;
  module.def("worst",
             [](std::string_view direction) { return worst(direction_of("", direction)); });
  module.def("is_in_best_third",
             [](double score, const std::vector<double>& rivals, std::string_view direction) {
               return is_in_best_third(score, rivals, direction_of("", direction));
             });
  module.def("is_better", [](double value, double than, std::string_view direction, double delta) {
    return is_better(value, than, direction_of("", direction), delta);
  });
}

void bind_finders(py::module_& module) {
  py::class_<FoundRate>(module, "FoundRate")
      .def_readonly("lr", &FoundRate::lr)
      .def_readonly("reason", &FoundRate::reason);
  module.def("range_test",
             [](const std::function<double(double)>& step, double least, double most, int count) {
               return range_test(step, {.min_lr = least, .max_lr = most, .num_iters = count});
             });
  module.def("range_test",
             [](const std::function<double(double)>& step) { return range_test(step, {}); });
  module.def("pin_batch_size", [](const FitsInMemory& fits, std::int64_t effective, int devices,
                                  const std::string& path, bool retune, const Peers& peers,
                                  const Log& log) {
    const auto pin =
        pin_batch_size(fits, effective, devices, {.pin_path = path, .retune = retune}, peers, log);
    return std::pair(pin.device_batch, pin.accumulate_grad_batches);
  });
  module.def("pin_learning_rate", [](const std::function<FoundRate()>& find,
                                     const std::string& path, bool retune, const Peers& peers,
                                     const Log& log) {
    return pin_learning_rate(find, {.pin_path = path, .retune = retune}, peers, log).learning_rate;
  });
  module.def("within_host_memory", within_host_memory);
}

}  // namespace

void bind_recipe(py::module_& module) {
  bind_recipes(module);
  bind_auto_recipe(module);
  bind_space(module);
  bind_goal(module);
  bind_finders(module);
}

}  // namespace autotrainer::bindings

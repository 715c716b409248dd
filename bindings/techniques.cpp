// Binds the registry of speed techniques, so that Python can add to it, filter it and list it.

#include "module.h"
#include "plan/technique.h"

namespace autotrainer::bindings {

void bind_techniques(py::module_& module) {
  module.def(
      "register_technique",
      [](const std::string& key, const std::string& summary, std::string_view serves,
         std::string_view exactness, const std::string& guard, int order,
         const std::vector<std::string>& excludes) {
        register_technique({.key = key,
                            .summary = summary,
                            .serves = parse_serves(serves),
                            .exactness = parse_exactness(exactness),
                            .guard = guard,
                            .order = order,
                            .excludes = excludes});
      },
      py::arg("key"), py::arg("summary"), py::arg("serves"), py::arg("exactness"), py::arg("guard"),
      py::arg("order"), py::arg("excludes") = std::vector<std::string>());
  module.def("technique_keys", [] {
    std::vector<std::string> keys;
    for (const auto* technique : techniques()) {
      keys.push_back(technique->key);
    }
    return keys;
  });
  module.def("count_use", [](std::string_view key) { ++uses_of(key); });
  module.def("uses_of", [](std::string_view key) { return uses_of(key).load(); });
  module.def("note_fallback", note_fallback);
  module.def("forget_fallbacks", forget_fallbacks);
  module.def("techniques_text", techniques_text);
  module.def("techniques_json", techniques_json);

  py::class_<TechniqueFilter>(module, "TechniqueFilter")
      .def(py::init([] { return TechniqueFilter::read(); }))
      .def_property_readonly("is_fixed",
                             [](TechniqueFilter& self) { return self.only.has_value(); })
      .def("obstacle_to", &TechniqueFilter::obstacle_to)
      .def("restricted", &TechniqueFilter::restricted);
}

}  // namespace autotrainer::bindings

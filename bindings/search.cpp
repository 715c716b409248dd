// Binds the searches for the fastest step and the largest batch, and their reports, for Python.

#include "autotrainer/search/batch_search.h"
#include "python_subject.h"
#include "search/estimator_space.h"
#include "search/joint_search.h"
#include "search/prepare_record.h"

namespace autotrainer::bindings {
namespace {

void bind_report(py::module_& module) {
  copyable(py::class_<Trial>(module, "Trial"))
      .def_readonly("label", &Trial::label)
      .def_readonly("config", &Trial::config)
      .def_property_readonly("status", [](const Trial& self) { return name_of(self.status); })
      .def_readonly("speedup", &Trial::speedup)
      .def_readonly("ms_per_step", &Trial::ms_per_step)
      .def_readonly("compile_seconds", &Trial::compile_seconds)
      .def_readonly("reason", &Trial::reason);
  plain_struct<Report, std::shared_ptr<Report>>(module, "Report")
      .def_readonly("trials", &Report::trials)
      .def_readonly("winner", &Report::winner)
      .def_readwrite("config", &Report::config)
      .def_readonly("search_seconds", &Report::search_seconds)
      .def_readonly("cached", &Report::cached)
      .def_readonly("interrupted", &Report::interrupted)
      .def_property_readonly("steps", [](const Report& r) { return r.run ? r.run->steps : 0; })
      .def_property_readonly("speedup", &Report::speedup)
      .def_property_readonly("break_even_steps", &Report::break_even_steps)
      .def("to_json", &Report::to_json)
      .def("to_html", &Report::to_html)
      .def(py::pickle([](const Report& self) { return self.to_json(); }, &Report::from_json))
      .def("__str__", &Report::to_text)
      .def("__repr__", &Report::to_text);
}

}  // namespace

void bind_search(py::module_& module) {
  bind_report(module);
  py::class_<Fingerprint>(module, "Fingerprint")
      .def_readonly("loss", &Fingerprint::loss)
      .def_readwrite("operations", &Fingerprint::operations);
  py::class_<Budget>(module, "Budget").def(py::init<double>()).def(py::init<const char*>());

  module.def(
      "search", [](const Peers& peers, py::object subject, const SearchSpace& space,
                   const Budget& budget, Cache cache, const std::string& workload, const Log& log) {
        PythonSubject<> adapter(std::move(subject));
        return record_report(search_jointly(
            peers, adapter, space, {.budget = budget, .cache = cache, .workload = workload}, log));
      });
  module.def("warn_of_going_live", warn_of_going_live);
  module.def("record_report", record_report);
  module.def("last_report", [] { return prepare_record().report; });
  module.def("prepared_settings", [] { return prepare_record().settings; });
  module.def("record_applied", record_applied);

  py::class_<BatchGrowth>(module, "BatchGrowth")
      .def_readonly("size", &BatchGrowth::size)
      .def_readonly("message", &BatchGrowth::message);
  module.def("estimator_space", estimator_space);
  module.def("largest_batch", largest_batch);
  module.def("no_batch_fits", no_batch_fits);
  module.def("grow_batch", grow_batch);
}

}  // namespace autotrainer::bindings

// Exposes logging, findings, messages between ranks and file helpers to Python, and translates C++
// exceptions into Python's.

#include "autotrainer/base/build.h"
#include "autotrainer/base/log.h"
#include "autotrainer/base/peers.h"
#include "base/errors.h"
#include "base/files.h"
#include "base/text.h"
#include "module.h"
#include "python_writer.h"

namespace autotrainer::bindings {
namespace {

void translate_file_errors(std::exception_ptr thrown) {
  try {
    std::rethrow_exception(std::move(thrown));
  } catch (const std::filesystem::filesystem_error& error) {
    const auto name = py::module_::import("os").attr("fsdecode")(py::bytes(error.path1().string()));
    py::set_error(PyExc_OSError,
                  py::make_tuple(error.code().value(), error.code().message(), name));
  }
}

Log make_log(int rank, bool verbose, const std::function<void(bool, py::bytes)>& write) {
  return log_of_rank(rank, verbose, [write](LogLevel level, const std::string& line) {
    write(level >= LogLevel::warning, py::bytes(line));
  });
}

Peers make_peers(int rank, int size,
                 const std::function<std::vector<std::string>(py::bytes)>& all_gather) {
  return {.rank = rank, .size = size, .all_gather = [all_gather](const std::string& message) {
            return all_gather(py::bytes(message));
          }};
}

/// Turns std::invalid_argument into ValueError. The message may quote a file or a path that is not
/// UTF-8, so such bytes are escaped.
void translate_bad_arguments(std::exception_ptr thrown) {
  try {
    std::rethrow_exception(std::move(thrown));
  } catch (const std::invalid_argument& error) {
    py::set_error(PyExc_ValueError,
                  py::bytes(error.what()).attr("decode")("utf-8", "backslashreplace"));
  }
}

}  // namespace

void bind_base(py::module_& module) {
  py::register_local_exception_translator(translate_file_errors);
  py::register_local_exception_translator(translate_bad_arguments);

  py::class_<Build>(module, "Build").def_readonly("version", &Build::version);
  module.def("this_build", this_build);

  py::class_<Finding>(module, "Finding")
      .def_readonly("message", &Finding::message)
      .def_property_readonly("ok",
                             [](const Finding& self) { return self.severity == Severity::ok; })
      .def("text", &Finding::text);
  module.def("any_failure", any_failure);
  module.def("findings_text", py::overload_cast<const std::vector<Finding>&>(to_text));
  module.def("findings_json", py::overload_cast<const std::vector<Finding>&>(to_json));

  py::class_<Log>(module, "Log")
      .def(py::init(&make_log))
      .def("info", &Log::info)
      .def("warn", &Log::warn)
      .def("tell", &Log::tell);

  py::class_<Peers>(module, "Peers")
      .def_readonly("rank", &Peers::rank)
      .def_readonly("size", &Peers::size)
      .def(py::init())
      .def(py::init(&make_peers));
  module.def("least_of", least_of);
  module.def("require_same_model", require_same_model);

  module.def("choose", [](std::string_view what, std::string_view value,
                          const std::vector<std::string>& valid) {
    return valid.at(choose(what, value, std::vector<std::string_view>(valid.begin(), valid.end())));
  });
  module.def("digest", digest);
  module.def("first_line", first_line);
  module.def("is_out_of_memory", is_out_of_memory);
  module.def("write_naming", write_naming);
  module.def("replace_file", [](const std::filesystem::path& path, const py::function& write) {
    replace_file(path, as_writer(write));
  });
  module.def("write_file", write_file);
}

}  // namespace autotrainer::bindings

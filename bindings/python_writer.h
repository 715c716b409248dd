#pragma once

// Lets the core call a Python function that writes a file, and learn why a write failed.

#include <filesystem>
#include <functional>

#include "module.h"

namespace autotrainer::bindings {

/// Calls `write`, and raises an OSError that names `path` if the system refused a write. Python's
/// files report a full disk without their name, and torch.save hides it behind an error of its own.
inline void write_naming(const std::filesystem::path& path, const std::function<void()>& write) {
  try {
    write();
  } catch (const py::error_already_set& error) {
    const bool may_hide_it = error.matches(PyExc_RuntimeError);
    const py::object cause = may_hide_it ? error.value().attr("__context__") : error.value();
    if (!py::isinstance(cause, PyExc_OSError) || !py::isinstance<py::int_>(cause.attr("errno"))) {
      throw;
    }
    throw std::filesystem::filesystem_error(
        "cannot write", path, {cause.attr("errno").cast<int>(), std::generic_category()});
  }
}

/// Returns a Python function of a path as one that throws filesystem_error for a refused write.
inline std::function<void(const std::filesystem::path&)> as_writer(const py::object& write) {
  return [write](const std::filesystem::path& path) { write_naming(path, [&] { write(path); }); };
}

}  // namespace autotrainer::bindings

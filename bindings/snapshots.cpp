// Tells in one call whether small objects, such as transforms, are as they were, down to the values
// in their lists and arrays. A data set asks this for every sample.

#include <torch/csrc/autograd/python_variable.h>

#include <string>

#include "tensors.h"

namespace autotrainer::bindings {
namespace {

constexpr int kMostValues = 64;  ///< No native transform reads a larger tensor.

/// Visits all that a value holds, and appends the content of its arrays to `bytes`. Objects other
/// than containers and arrays count by their identity alone.
template <typename Visit>
void walk(PyObject* value, int depth, std::string& bytes, Visit& visit) {
  visit(value);
  if (depth == 0) {
    return;
  }
  if (PyDict_Check(value)) {
    PyObject* key = nullptr;
    PyObject* item = nullptr;
    for (Py_ssize_t position = 0; PyDict_Next(value, &position, &key, &item) != 0;) {
      visit(key);
      walk(item, depth - 1, bytes, visit);
    }
    visit(Py_Ellipsis);
  } else if (PyList_Check(value) || PyTuple_Check(value)) {
    for (Py_ssize_t i = 0; i < PySequence_Fast_GET_SIZE(value); ++i) {
      walk(PySequence_Fast_GET_ITEM(value, i), depth - 1, bytes, visit);
    }
    visit(Py_Ellipsis);
  } else if (THPVariable_CheckExact(value) && THPVariable_Unpack(value).numel() <= kMostValues) {
    const auto tensor = THPVariable_Unpack(value).cpu().contiguous();
    bytes.append(static_cast<const char*>(tensor.const_data_ptr()), tensor.nbytes());
  } else if (PyObject_CheckBuffer(value) != 0) {
    const auto content = py::reinterpret_steal<py::bytes>(PyBytes_FromObject(value));
    if (!content) {
      throw py::error_already_set();
    }
    bytes += content;
  }
}

template <typename Visit>
std::string walk_all(const py::list& owners, Visit visit) {
  constexpr int kDeepest = 6;  // The numbers of AutoAugment's policy lie four containers deep.
  std::string bytes;
  for (const auto owner : owners) {
    visit(py::type::handle_of(owner).ptr());
    const auto attributes = PyType_Check(owner.ptr())
                                ? py::reinterpret_borrow<py::object>(
                                      reinterpret_cast<PyTypeObject*>(owner.ptr())->tp_dict)
                                : owner.attr("__dict__");
    walk(attributes.ptr(), kDeepest, bytes, visit);
  }
  return bytes;
}

/// The snapshot is a tuple, so that the collector sees the objects that it keeps alive.
py::tuple snapshot_of(const py::list& owners) {
  py::list items;
  const auto bytes = walk_all(owners, [&](PyObject* item) { items.append(item); });
  return py::make_tuple(owners, py::tuple(items), py::bytes(bytes));
}

bool is_as_in_snapshot(const py::tuple& snapshot) {
  const py::tuple items = snapshot[1];
  const auto size = PyTuple_GET_SIZE(items.ptr());
  Py_ssize_t count = 0;
  bool is_same = true;
  const auto bytes = walk_all(snapshot[0], [&](PyObject* item) {
    is_same = is_same && count < size && item == PyTuple_GET_ITEM(items.ptr(), count);
    ++count;
  });
  return is_same && count == size && bytes == snapshot[2].cast<std::string_view>();
}

}  // namespace

void bind_snapshots(py::module_& module) {
  module.def("snapshot_of", snapshot_of);
  module.def("is_as_in_snapshot", is_as_in_snapshot);
}

}  // namespace autotrainer::bindings

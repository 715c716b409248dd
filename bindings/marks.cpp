// Tells in one call whether a Python object is as it was when a guard last looked at it. A step
// leaves the caches cold, so each line of Python in a guard would cost about a microsecond.

#include <torch/csrc/autograd/python_variable.h>

#include <array>

#include "tensors.h"

namespace autotrainer::bindings {
namespace {

/// Calls `visit` with each key and value of a dict, each item of a list or tuple, or a tensor's
/// `requires_grad`.
template <typename Visit>
void for_each_item(PyObject* container, Visit visit) {
  if (PyDict_Check(container)) {
    PyObject* key = nullptr;
    PyObject* value = nullptr;
    for (Py_ssize_t position = 0; PyDict_Next(container, &position, &key, &value) != 0;) {
      visit(key);
      visit(value);
    }
  } else if (PyList_Check(container) || PyTuple_Check(container)) {
    for (Py_ssize_t i = 0; i < PySequence_Fast_GET_SIZE(container); ++i) {
      visit(PySequence_Fast_GET_ITEM(container, i));
    }
  } else if (THPVariable_Check(container)) {
    visit(THPVariable_Unpack(container).requires_grad() ? Py_True : Py_False);
  }
}

py::object attributes_of(py::handle owner) {
  auto* attributes = PyObject_GenericGetDict(owner.ptr(), nullptr);
  if (attributes == nullptr) {
    throw py::error_already_set();
  }
  return py::reinterpret_steal<py::object>(attributes);
}

/// Returns a number that grows when the owner's `__dict__` is shared or copied, if it has a token
/// of this name to which nothing else refers.
Py_ssize_t count_holders(py::handle owner, py::handle token_name) {
  if (token_name.is_none()) {
    return 0;
  }
  const auto attributes = attributes_of(owner);
  auto* token = PyDict_GetItem(attributes.ptr(), token_name.ptr());
  return attributes.ref_count() + (token == nullptr ? 0 : Py_REFCNT(token));
}

/// Calls `visit` with the owner's class, its own attributes of these names, and the containers'
/// items. Each container ends with an Ellipsis, which also stands for a missing attribute.
template <typename Visit>
void for_each_marked(py::handle owner, py::handle names, py::handle containers, Visit visit) {
  const auto attributes = attributes_of(owner);
  visit(py::type::handle_of(owner).ptr());
  for_each_item(names.ptr(), [&](PyObject* name) {
    auto* value = PyDict_GetItem(attributes.ptr(), name);
    visit(value == nullptr ? Py_Ellipsis : value);
  });
  for_each_item(containers.ptr(), [&](PyObject* container) {
    for_each_item(container, visit);
    visit(Py_Ellipsis);
  });
}

/// Python gives a class a new version whenever it or a base changes. 0 means that it has none.
unsigned long version_of_class(py::handle owner) { return Py_TYPE(owner.ptr())->tp_version_tag; }

bool is_fraction(PyObject* value) {
  return PyFloat_CheckExact(value) && PyFloat_AS_DOUBLE(value) > 0 && PyFloat_AS_DOUBLE(value) < 1;
}

/// The mark is a tuple, so that the collector sees the objects that it keeps alive.
py::tuple mark_of(py::handle owner, const py::tuple& names, const py::list& containers,
                  py::handle token_name) {
  py::list items;
  for_each_marked(owner, names, containers, [&](PyObject* item) { items.append(item); });
  return py::make_tuple(version_of_class(owner), names, containers, py::tuple(items), token_name,
                        count_holders(owner, token_name));
}

/// One fraction may have replaced another, as schedulers do to a rate at every step.
bool is_as_marked(py::handle owner, PyObject* mark) {
  const auto part = [&](Py_ssize_t position) { return PyTuple_GET_ITEM(mark, position); };
  const auto version = version_of_class(owner);
  if (PyTuple_GET_SIZE(mark) != 6 || version == 0 || version != PyLong_AsUnsignedLong(part(0)) ||
      count_holders(owner, part(4)) != PyLong_AsSsize_t(part(5))) {
    return false;
  }
  Py_ssize_t count = 0;
  bool is_same = true;
  for_each_marked(owner, part(1), part(2), [&](PyObject* item) {
    is_same = is_same && count < PyTuple_GET_SIZE(part(3));
    auto* marked = is_same ? PyTuple_GET_ITEM(part(3), count++) : nullptr;
    is_same = is_same && (item == marked || (is_fraction(item) && is_fraction(marked)));
  });
  return is_same && count == PyTuple_GET_SIZE(part(3));
}

PyObject* call_is_as_marked(PyObject* /*module*/, PyObject* arguments) try {
  PyObject* owner = nullptr;
  PyObject* mark = nullptr;
  if (PyArg_UnpackTuple(arguments, "is_as_marked", 2, 2, &owner, &mark) == 0) {
    return nullptr;
  }
  return py::bool_(PyTuple_Check(mark) && is_as_marked(owner, mark)).release().ptr();
} catch (py::error_already_set& error) {
  error.restore();
  return nullptr;
}

PyObject* call_is_list_of_ints(PyObject* /*module*/, PyObject* value) {
  bool are_ints = PyList_CheckExact(value);
  for (Py_ssize_t i = 0; are_ints && i < PyList_GET_SIZE(value); ++i) {
    are_ints = PyLong_CheckExact(PyList_GET_ITEM(value, i));
  }
  return py::bool_(are_ints).release().ptr();
}

}  // namespace

void bind_marks(py::module_& module) {
  module.def("mark_of", mark_of, py::arg(), py::arg(), py::arg(), py::arg("token") = py::none());
  module.def("count_holders", count_holders);
  // These run at every step, and pybind11's dispatch would take longer than they do.
  static std::array<PyMethodDef, 3> functions = {{
      {.ml_name = "is_as_marked",
       .ml_meth = call_is_as_marked,
       .ml_flags = METH_VARARGS,
       .ml_doc = nullptr},
      {.ml_name = "is_list_of_ints",
       .ml_meth = call_is_list_of_ints,
       .ml_flags = METH_O,
       .ml_doc = nullptr},
      {},
  }};
  if (PyModule_AddFunctions(module.ptr(), functions.data()) != 0) {
    throw py::error_already_set();
  }
}

}  // namespace autotrainer::bindings

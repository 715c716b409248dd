// Collates samples as torch's default_collate does, straight into the batch. Whatever is not of a
// plain, exact type goes to a Python function, which also raises torch's own errors.

#include <ATen/ops/empty.h>
#include <torch/csrc/autograd/python_variable.h>

#include <algorithm>
#include <cstring>
#include <optional>
#include <span>
#include <string_view>
#include <vector>

#include "data/batch_memory.h"
#include "tensors.h"

namespace autotrainer::bindings {
namespace {

/// The same part of each sample.
using Column = std::span<PyObject* const>;

/// A view of a NumPy array or number. It is empty if that has none, as a date has not.
class Buffer {
 public:
  explicit Buffer(PyObject* value) {
    if (PyObject_GetBuffer(value, &view_, PyBUF_RECORDS_RO) != 0) {
      PyErr_Clear();
      view_ = {};
    }
  }
  Buffer(const Buffer&) = delete;
  Buffer& operator=(const Buffer&) = delete;
  ~Buffer() { PyBuffer_Release(&view_); }

  at::DimVector shape() const { return {view_.shape, view_.shape + view_.ndim}; }

  std::optional<at::ScalarType> type() const {
    constexpr std::string_view kFormats = "?Bbhilqefd";
    constexpr std::array kTypes = {at::kBool, at::kByte, at::kChar, at::kShort, at::kInt,
                                   at::kLong, at::kLong, at::kHalf, at::kFloat, at::kDouble};
    const std::string_view format = view_.format == nullptr ? "" : view_.format;
    const auto position = format.size() == 1 ? kFormats.find(format) : std::string_view::npos;
    // torch refuses strides that are negative or split an item.
    const bool has_plain_strides =
        view_.strides == nullptr ||
        std::all_of(view_.strides, view_.strides + view_.ndim,
                    [&](auto stride) { return stride >= 0 && stride % view_.itemsize == 0; });
    return position < kTypes.size() && has_plain_strides ? std::optional(kTypes[position])
                                                         : std::nullopt;
  }

  bool is_contiguous() const { return PyBuffer_IsContiguous(&view_, 'C') != 0; }
  bool copy_to(std::byte* out) const {
    return PyBuffer_ToContiguous(out, &view_, view_.len, 'C') == 0;
  }

 private:
  Py_buffer view_{};
};

bool is_plain(const at::Tensor& tensor) {
  return tensor.is_cpu() && tensor.layout() == at::kStrided && !tensor.is_nested() &&
         !tensor.is_quantized() && !tensor.requires_grad() && !tensor.is_conj() &&
         !tensor.is_neg() && tensor.has_storage() && tensor.is_contiguous() && tensor.numel() > 0 &&
         tensor.const_data_ptr() != nullptr &&
         // With more dimensions, torch's result can depend on the strides of those of size 1.
         (tensor.dim() < 4 || tensor.suggest_memory_format() == at::MemoryFormat::Contiguous);
}

class Collator {
 public:
  /// `others(column)` collates what this does not, and `allocate(shape, dtype)` makes a large
  /// batch.
  Collator(py::object others, py::object allocate, py::object array_type, py::object number_types)
      : others_(std::move(others)),
        allocate_(std::move(allocate)),
        array_type_(std::move(array_type)),
        number_types_(std::move(number_types)) {}

  /// `as_list` says whether torch would hold this column in a list, or else in a tuple.
  py::object collate(Column column, bool as_list) const {
    if (auto batch = is_of_one_type(column) ? natively(column) : py::object()) {
      return batch;
    }
    py::list items(column.size());
    for (std::size_t i = 0; i < column.size(); ++i) {
      items[i] = column[i];
    }
    return others_(as_list ? py::object(items) : py::tuple(items));
  }

 private:
  static bool is_of_one_type(Column column) {
    return !column.empty() && std::ranges::all_of(column, [&](PyObject* item) {
      return Py_TYPE(item) == Py_TYPE(column[0]);
    });
  }

  /// Returns null if the column is for `others`.
  py::object natively(Column column) const {
    PyObject* first = column[0];
    if (PyTuple_CheckExact(first) || PyList_CheckExact(first)) {
      return sequences(column);
    }
    if (PyDict_CheckExact(first)) {
      return mappings(column);
    }
    if (Py_TYPE(first) == reinterpret_cast<PyTypeObject*>(THPVariableClass)) {
      return tensors(column);
    }
    if (PyFloat_CheckExact(first)) {
      return numbers<double>(column, PyFloat_AsDouble);
    }
    if (PyBool_Check(first)) {
      return numbers<bool>(column, [](PyObject* item) { return item == Py_True; });
    }
    if (PyLong_CheckExact(first)) {
      return numbers<std::int64_t>(column, PyLong_AsLongLong);
    }
    const auto type = py::type::handle_of(first);
    return type.is(array_type_) || number_types_.contains(type) ? arrays(column) : py::object();
  }

  at::Tensor batch_for(Column column, at::IntArrayRef sample, at::ScalarType type) const {
    constexpr std::size_t kLarge = 1 << 18;
    at::DimVector shape = {std::ssize(column)};
    shape.append(sample.begin(), sample.end());
    if (c10::multiply_integers(shape) * c10::elementSize(type) < kLarge) {
      return at::empty(shape, type);
    }
    return allocate_(std::vector(shape.begin(), shape.end()), type).cast<at::Tensor>();
  }

  template <typename Number>
  py::object numbers(Column column, auto value_of) const {
    const auto batch = at::empty({std::ssize(column)}, c10::CppTypeToScalarType<Number>::value);
    std::ranges::transform(column, batch.template mutable_data_ptr<Number>(), value_of);
    if (PyErr_Occurred() != nullptr) {
      PyErr_Clear();
      return {};
    }
    return py::cast(batch);
  }

  py::object tensors(Column column) const {
    const auto& first = THPVariable_Unpack(column[0]);
    const bool are_alike = std::ranges::all_of(column, [&](PyObject* item) {
      const auto& tensor = THPVariable_Unpack(item);
      return is_plain(tensor) && tensor.dtype() == first.dtype() && tensor.sizes() == first.sizes();
    });
    if (!are_alike) {
      return {};
    }
    const auto batch = batch_for(column, first.sizes(), first.scalar_type());
    auto* out = static_cast<std::byte*>(batch.mutable_data_ptr());
    const auto bytes = first.nbytes();
    for (std::size_t i = 0; i < column.size(); ++i) {
      std::memcpy(out + (i * bytes), THPVariable_Unpack(column[i]).const_data_ptr(), bytes);
    }
    return py::cast(batch);
  }

  py::object arrays(Column column) const {
    constexpr std::size_t kWorthTorch =
        1024;  // It copies a large strided array faster than Python.
    const Buffer first(column[0]);
    const auto type = first.type();
    const auto shape = first.shape();
    const auto count = static_cast<std::size_t>(c10::multiply_integers(shape));
    if (!type || count == 0) {
      return {};
    }
    const auto batch = batch_for(column, shape, *type);
    auto* out = static_cast<std::byte*>(batch.mutable_data_ptr());
    for (PyObject* item : column) {
      const Buffer array(item);
      const bool is_quick = array.is_contiguous() || (shape.size() == 1 && count < kWorthTorch);
      if (array.type() != type || array.shape() != shape || !is_quick || !array.copy_to(out)) {
        return {};
      }
      out += count * batch.element_size();
    }
    return py::cast(batch);
  }

  /// The parts are held while they are collated, since `others` may run any code.
  py::object collate_parts(const py::tuple& parts, bool as_list) const {
    return collate({PySequence_Fast_ITEMS(parts.ptr()), parts.size()}, as_list);
  }

  py::object sequences(Column column) const {
    const auto length = PySequence_Fast_GET_SIZE(column[0]);
    if (std::ranges::any_of(
            column, [&](PyObject* item) { return PySequence_Fast_GET_SIZE(item) != length; })) {
      return {};
    }
    std::vector<py::tuple> columns;
    for (Py_ssize_t position = 0; position < length; ++position) {
      auto& parts = columns.emplace_back(column.size());
      for (std::size_t i = 0; i < column.size(); ++i) {
        PyTuple_SET_ITEM(parts.ptr(), i, Py_NewRef(PySequence_Fast_GET_ITEM(column[i], position)));
      }
    }
    py::list batch;
    for (const auto& parts : columns) {
      batch.append(collate_parts(parts, false));
    }
    return batch;
  }

  py::object mappings(Column column) const {
    py::dict batch;
    for (const auto key : py::list(py::reinterpret_borrow<py::dict>(column[0]))) {
      const py::tuple parts(column.size());
      for (std::size_t i = 0; i < column.size(); ++i) {
        const py::object part = py::handle(column[i])[key];
        PyTuple_SET_ITEM(parts.ptr(), i, Py_NewRef(part.ptr()));
      }
      batch[key] = collate_parts(parts, true);
    }
    return batch;
  }

  py::object others_;
  py::object allocate_;
  py::object array_type_;
  py::object number_types_;
};

}  // namespace

void bind_collate(py::module_& module) {
  module.def("collate", [](const py::object& samples, py::object others, py::object allocate,
                           py::object array_type, py::object number_types) {
    const py::tuple held(samples);
    return Collator(std::move(others), std::move(allocate), std::move(array_type),
                    std::move(number_types))
        .collate({PySequence_Fast_ITEMS(held.ptr()), held.size()}, PyList_Check(samples.ptr()));
  });
  py::class_<Recycler, std::shared_ptr<Recycler>>(module, "Recycler")
      .def(py::init(&Recycler::shared))
      .def("__call__",
           [](Recycler& recycler, const std::vector<std::int64_t>& shape, at::ScalarType type) {
             return tensor_in(recycler(c10::multiply_integers(shape) * c10::elementSize(type)),
                              shape, type);
           });
}

}  // namespace autotrainer::bindings

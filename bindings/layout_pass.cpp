// Keeps a Python model's activations in channels_last for as long as no other code can tell. It
// runs between all operators, on cold caches, where Python would cost what the layout gains.

#include <ATen/SavedTensorHooks.h>
#include <ATen/SequenceNumber.h>
#include <ATen/ops/empty.h>
#include <c10/core/GradMode.h>
#include <c10/core/InferenceMode.h>
#include <torch/csrc/autograd/python_variable.h>

#include <algorithm>
#include <array>
#include <vector>

#include "tensors.h"

namespace autotrainer::bindings::layout_pass {
namespace {

/// What a function of torch's has to do with layouts. Any other function could tell them apart.
enum class Role : std::uint8_t {
  question,     ///< It reads neither values nor strides.
  convolution,  ///< It gains from channels_last.
  blind,        ///< It gives the same values in either layout, and returns no view of an argument.
  dropout,      ///< It is blind unless it draws a mask.
  other,
};

const at::Tensor& unpacked(py::handle tensor) { return THPVariable_Unpack(tensor.ptr()); }

void add_tensors_in(py::handle value, std::vector<py::handle>& found) {
  if (THPVariable_Check(value.ptr())) {
    found.push_back(value);
  } else if (PyList_Check(value.ptr()) || PyTuple_Check(value.ptr())) {
    for (Py_ssize_t i = 0; i < PySequence_Fast_GET_SIZE(value.ptr()); ++i) {
      add_tensors_in(PySequence_Fast_GET_ITEM(value.ptr(), i), found);
    }
  } else if (PyDict_Check(value.ptr())) {
    for (const auto& entry : py::reinterpret_borrow<py::dict>(value)) {
      add_tensors_in(entry.second, found);
    }
  }
}

/// Returns whether this is a tensor with strides that keep torch's operators in the plain layout.
bool is_plain(py::handle value) {
  if (!THPVariable_CheckExact(value.ptr())) {
    return false;
  }
  const auto& tensor = unpacked(value);
  return tensor.layout() == at::kStrided && !tensor.is_nested() && tensor.is_contiguous() &&
         (tensor.dim() != 4 || tensor.stride(1) == tensor.size(2) * tensor.size(3));
}

bool is_one_pixel(const at::Tensor& tensor) { return tensor.size(-1) == 1 && tensor.size(-2) == 1; }

bool has_one_layout(py::handle value) {
  return is_plain(value) && (unpacked(value).dim() < 2 || is_one_pixel(unpacked(value)));
}

/// Returns a view of a tensor, whose backward pass gives the gradient the plain layout.
at::Tensor with_plain_gradient(const at::Tensor& tensor) {
  return tensor.view(-1).view(tensor.sizes());
}

/// Returns a copy that shares the image's version counter, so that autograd notices if the image
/// is changed in place before the backward pass.
at::Tensor in_channels_last(const at::Tensor& image) {
  const py::gil_scoped_release others_run;
  auto relaid = image.detach().to(image.options(), false, false, at::MemoryFormat::ChannelsLast);
  if (!c10::GradMode::is_enabled() || image.is_inference()) {
    return relaid;
  }
  auto alias = with_plain_gradient(image);
  alias.set_data(relaid);
  return alias;
}

void give_plain_memory(const at::Tensor& tensor) {
  const py::gil_scoped_release others_run;
  const c10::InferenceMode mode(tensor.is_inference());
  tensor.set_data(tensor.detach().clone(at::MemoryFormat::Contiguous));
}

/// Returns whether Python code could still reach a tensor that we hold one reference to.
bool is_held_elsewhere(py::handle tensor) {
  // Some versions of torch add a reference while C++ holds the tensor, so both counts are measured.
  static const auto kUnheld = [] {
    const auto object = py::cast(at::empty({0}));
    const auto alone = object.ref_count();
    const std::vector<at::Tensor> holder = {unpacked(object)};
    return std::array{alone, object.ref_count()};
  }();
  return tensor.ref_count() > kUnheld.at(unpacked(tensor).use_count() > 1 ? 1 : 0);
}

/// Runs the operators of one forward pass.
class LayoutPass {
 public:
  LayoutPass(py::dict roles, bool only_watches)
      : roles_(std::move(roles)), only_watches_(only_watches) {}

  py::object run(py::handle function, const py::tuple& args, py::handle keywords) {
    note_unseen_operators();
    try {
      auto output = route(function, args, keywords);
      next_node_ = at::sequence_number::peek();
      return output;
    } catch (...) {
      next_node_ = at::sequence_number::peek();
      throw;
    }
  }

  /// Gives the plain layout to every activation that outlives the pass.
  void finish() {
    note_unseen_operators();
    forget_unreachable();
    while (!relaid_.empty()) {
      release(relaid_.back().tensor);
    }
  }

  bool has_served = false;
  bool has_unseen_code = false;  ///< Whether the model has called a script or an extension.
  std::string_view reason;       ///< Why a convolution kept the plain layout.

 private:
  /// An activation that stock PyTorch has in the plain layout.
  struct Relaid {
    py::object tensor;
    bool was_used = false;  ///< If so, its gradient will come in channels_last.
  };

  static py::object call(py::handle function, const py::tuple& args, py::handle keywords) {
    auto* result =
        PyObject_Call(function.ptr(), args.ptr(), keywords.is_none() ? nullptr : keywords.ptr());
    if (result == nullptr) {
      throw py::error_already_set();
    }
    return py::reinterpret_steal<py::object>(result);
  }

  Role role_of(py::handle function) const {
    auto* role = PyDict_GetItem(roles_.ptr(), function.ptr());
    return role == nullptr ? Role::other : py::handle(role).cast<Role>();
  }

  Relaid* find(py::handle tensor) {
    const auto found =
        std::ranges::find_if(relaid_, [&](const Relaid& each) { return each.tensor.is(tensor); });
    return found == relaid_.end() ? nullptr : &*found;
  }

  py::object route(py::handle function, const py::tuple& args, py::handle keywords) {
    const auto role = only_watches_ ? Role::question : role_of(function);
    if (role == Role::convolution && args.size() >= 2) {
      reason = convolution_obstacle(args[0], args[1]);
      if (reason.empty()) {
        return kept(call(function, for_convolution(args), keywords));
      }
    }
    if (role == Role::question || relaid_.empty()) {
      return call(function, args, keywords);
    }
    std::vector<py::handle> operands;
    add_tensors_in(args, operands);
    add_tensors_in(keywords, operands);
    const bool takes_relaid = std::ranges::any_of(operands, [&](auto each) { return find(each); });
    if (takes_relaid && is_blind(role, operands, keywords)) {
      std::ranges::for_each(operands, [&](auto each) { note_use(each); });
      return kept(call(function, args, keywords));
    }
    std::ranges::for_each(operands, [&](auto each) { release(each); });
    return call(function, args, keywords);
  }

  py::tuple for_convolution(const py::tuple& args) {
    has_served = true;
    note_use(args[0]);
    py::list changed(args);
    if (find(args[0]) == nullptr) {
      changed[0] = in_channels_last(unpacked(args[0]));
    }
    changed[1] = with_plain_gradient(unpacked(args[1]));
    return {changed};
  }

  std::string_view convolution_obstacle(py::handle input, py::handle filters) {
    if (may_run_unwatched()) {
      return "its convolutions are recomputed, offloaded or run in another gradient mode";
    }
    const bool is_relaid = find(input) != nullptr;
    if (!(is_relaid || is_plain(input)) || !is_plain(filters) || unpacked(input).dim() != 4 ||
        unpacked(filters).dim() != 4) {
      return "the script has chosen the layout of its images or weights";
    }
    // The weights are rearranged at each call, which the activations must repay. Those of one
    // pixel are the same in both layouts.
    const auto& image = unpacked(input);
    const auto& weight = unpacked(filters);
    const bool is_free = is_relaid && is_one_pixel(weight);
    const bool is_dear = image.is_cpu() && image.numel() < weight.numel() && !is_free;
    return image.size(2) * image.size(3) < 2 || is_dear
               ? "its feature maps are smaller than its weights"
               : "";
  }

  bool is_blind(Role role, const std::vector<py::handle>& operands, py::handle keywords) {
    const bool is_idle =
        role == Role::dropout && !(py::bool_(keywords["training"]) && py::bool_(keywords["p"]));
    const bool has_out = !keywords.is_none() && keywords.contains("out");
    // A plain image among the operands could get its gradient in channels_last.
    return (role == Role::blind || is_idle) && !has_out && !may_run_unwatched() &&
           std::ranges::all_of(operands,
                               [&](auto each) { return find(each) || has_one_layout(each); });
  }

  /// Returns whether this may be code that a backward pass reruns or continues unwatched, as with
  /// checkpointing and custom autograd functions.
  bool may_run_unwatched() const {
    return c10::GradMode::is_enabled() != needs_gradients_ ||
           at::SavedTensorDefaultHooks::get_hooks(true).has_value();
  }

  /// An operator that passes unseen still makes an autograd node. So does a custom function, whose
  /// own operators then come with gradients off.
  void note_unseen_operators() {
    has_unseen_code |= at::sequence_number::peek() != next_node_ && c10::GradMode::is_enabled();
  }

  void note_use(py::handle tensor) {
    if (auto* entry = find(tensor)) {
      entry->was_used = true;
    }
  }

  py::object kept(py::object output) {
    forget_unreachable();
    std::vector<py::handle> tensors;
    add_tensors_in(output, tensors);
    for (const auto tensor : tensors) {
      if (find(tensor) == nullptr) {
        relaid_.push_back({.tensor = py::reinterpret_borrow<py::object>(tensor)});
      }
    }
    return output;
  }

  void forget_unreachable() {
    std::erase_if(relaid_, [](const Relaid& each) { return !is_held_elsewhere(each.tensor); });
  }

  /// Gives an activation, and later its gradient, the plain layout.
  void release(py::handle activation) {
    auto* entry = find(activation);
    if (entry == nullptr) {
      return;
    }
    const Relaid released = *entry;
    relaid_.erase(relaid_.begin() + (entry - relaid_.data()));
    const auto& tensor = unpacked(released.tensor);
    if (!is_plain(released.tensor)) {
      give_plain_memory(tensor);
    }
    if (released.was_used && tensor.requires_grad() && tensor.dim() == 4) {
      tensor.register_hook([](const at::Tensor& gradient) {
        return gradient.defined() ? gradient.contiguous() : gradient;
      });
    }
  }

  py::dict roles_;
  bool only_watches_;
  bool needs_gradients_ = c10::GradMode::is_enabled();
  std::uint64_t next_node_ = at::sequence_number::peek();
  std::vector<Relaid> relaid_;
};

}  // namespace
}  // namespace autotrainer::bindings::layout_pass

namespace autotrainer::bindings {

void bind_layout_pass(py::module_& module) {
  using layout_pass::LayoutPass;
  using layout_pass::Role;
  py::enum_<Role>(module, "LayoutRole")
      .value("question", Role::question)
      .value("convolution", Role::convolution)
      .value("blind", Role::blind)
      .value("dropout", Role::dropout);
  py::class_<LayoutPass>(module, "LayoutPass")
      .def(py::init<py::dict, bool>())
      .def("run", &LayoutPass::run)
      .def("finish", &LayoutPass::finish)
      .def_readonly("has_served", &LayoutPass::has_served)
      .def_readonly("has_unseen_code", &LayoutPass::has_unseen_code)
      .def_readonly("reason", &LayoutPass::reason);
}

}  // namespace autotrainer::bindings

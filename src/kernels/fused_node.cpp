// The one autograd function that serves all fused operators.

#include "kernels/fused_node.h"

#include <c10/core/impl/TorchDispatchModeTLS.h>
#include <torch/csrc/autograd/autograd.h>
#include <torch/csrc/autograd/custom_function.h>

#include <algorithm>
#include <bit>

namespace autotrainer::kernels {
namespace {

using torch::autograd::AutogradContext;

/// The arguments of the function that autograd must not take for inputs.
struct Computed {
  const FusedOperator* fused;
  const FusedCall* call;
  Tensors* outputs;
};

Tensors defined_among(Tensors tensors) {
  std::erase_if(tensors, [](const at::Tensor& each) { return !each.defined(); });
  return tensors;
}

void fill_with_zeros(Tensors& grads, AutogradContext& context) {
  for (std::size_t i = 0; i < grads.size(); ++i) {
    if (!grads[i].defined()) {
      grads[i] = at::zeros(context.saved_data["sizes"].toListRef()[i].toIntVector(), at::kFloat);
    }
  }
}

/// Repeats the call with torch's operators, and lets autograd find its gradients.
Tensors gradients_in_stock(const FusedOperator& fused, FusedCall call, const Tensors& grads,
                           const Wanted& wanted) {
  const bool makes_graph = at::GradMode::is_enabled();
  const at::AutoGradMode with_gradients(true);
  const c10::impl::ExcludeDispatchKeyGuard in_fp32(c10::autocast_dispatch_keyset);
  Tensors sources;
  for (std::size_t i = 0; i < wanted.size(); ++i) {
    if (wanted[i]) {  // With an alias, no input's hooks run here and none counts as another's.
      sources.push_back(call.inputs[i] = call.inputs[i].alias());
    }
  }
  const auto found = torch::autograd::grad(fused.in_stock(call), sources, grads, makes_graph,
                                           makes_graph, /*allow_unused=*/true);
  Tensors all(wanted.size());
  auto next = found.begin();
  for (std::size_t i = 0; i < wanted.size(); ++i) {
    all[i] = wanted[i] ? *next++ : at::Tensor();
  }
  return all;
}

}  // namespace

struct Fused : torch::autograd::Function<Fused> {
  static Tensors forward(AutogradContext* context, at::TensorList /*inputs*/, Computed computed) {
    const auto& [inputs, kept, numbers] = *computed.call;
    auto saved = computed.fused->is_differentiable ? Tensors(inputs.size()) : inputs;
    saved.insert(saved.end(), kept.begin(), kept.end());
    context->save_for_backward(saved);
    c10::List<bool> are_given;
    for (const auto& input : inputs) {
      are_given.push_back(input.defined());
    }
    context->saved_data["are_given"] = are_given;
    context->saved_data["numbers"] = numbers;
    context->saved_data["operator"] = std::bit_cast<std::int64_t>(computed.fused);
    context->set_materialize_grads(false);
    if (computed.outputs->size() > 1) {
      c10::List<std::vector<std::int64_t>> sizes;
      for (const auto& output : *computed.outputs) {
        sizes.push_back(output.sizes().vec());
      }
      context->saved_data["sizes"] = sizes;
    }
    return std::move(*computed.outputs);
  }

  // NOLINTNEXTLINE(performance-unnecessary-value-param): autograd sets the signature.
  static Tensors backward(AutogradContext* context, Tensors grads) {
    const auto& fused =
        *std::bit_cast<const FusedOperator*>(context->saved_data["operator"].toInt());
    const auto are_given = context->saved_data["are_given"].toBoolList().vec();
    const auto saved = context->get_saved_variables();
    // Zeros would make an optimizer step the weights that stock leaves without a gradient.
    if (std::ranges::none_of(grads, &at::Tensor::defined)) {
      return Tensors(std::ranges::count(are_given, true) + 1);
    }
    fill_with_zeros(grads, *context);
    const auto end_of_inputs = saved.begin() + std::ssize(are_given);
    const FusedCall call{.inputs = {saved.begin(), end_of_inputs},
                         .kept = {end_of_inputs, saved.end()},
                         .numbers = context->saved_data["numbers"].toDoubleVector()};
    Wanted wanted;
    std::size_t edge = 0;
    for (const bool is_given : are_given) {
      wanted.push_back(is_given && context->needs_input_grad(edge++));
    }
    // A saved weight may have been given other memory since, as sharding and offloading do.
    const auto is_usable = [](auto& each) { return !each.defined() || is_plain_tensor(each); };
    const bool is_plain =
        fused.is_differentiable ||
        (std::ranges::all_of(grads, is_first_derivative) && std::ranges::all_of(saved, is_usable));
    auto found = is_plain ? fused.backward(call, grads, wanted) : std::nullopt;
    const auto all = found ? std::move(*found) : gradients_in_stock(fused, call, grads, wanted);
    Tensors results;
    for (std::size_t i = 0; i < all.size(); ++i) {
      if (are_given[i]) {
        results.push_back(wanted[i] ? all[i] : at::Tensor());
      }
    }
    results.emplace_back();  // This one goes with `Computed`.
    return results;
  }
};

Tensors with_node(const FusedOperator& fused, Tensors outputs, const FusedCall& call) {
  const auto inputs = defined_among(call.inputs);
  if (!at::GradMode::is_enabled() || std::ranges::none_of(inputs, &at::Tensor::requires_grad)) {
    return outputs;
  }
  return Fused::apply(at::TensorList(inputs),
                      Computed{.fused = &fused, .call = &call, .outputs = &outputs});
}

bool is_plain_tensor(const at::Tensor& tensor) {
  constexpr c10::DispatchKeySet kPlain({c10::DispatchKey::CPU, c10::DispatchKey::AutogradCPU,
                                        c10::DispatchKey::ADInplaceOrView,
                                        c10::DispatchKey::AutocastCPU});
  return (tensor.key_set() | kPlain) == kPlain && tensor.has_storage() &&
         (tensor.numel() == 0 || tensor.storage().data() != nullptr);
}

bool is_first_derivative(const at::Tensor& grad) {
  return !at::GradMode::is_enabled() && is_plain_tensor(grad) && !grad._fw_grad(0).defined() &&
         !c10::impl::dispatch_mode_enabled();
}

}  // namespace autotrainer::kernels

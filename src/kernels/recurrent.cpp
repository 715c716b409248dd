// Stacks recurrent layers as torch does, each with one product for all of its inputs.

#include "kernels/recurrent.h"

#include <ATen/ATen.h>
#include <ATen/autocast_mode.h>

#include <numeric>

#include "kernels/fused_node.h"
#include "kernels/vector/product.h"

namespace autotrainer::kernels {
namespace {

using at::Tensor;

/// The inputs of the node of one layer and direction, in order.
enum LayerInput : std::uint8_t {
  kRows,
  kHidden,
  kCellState,
  kInputWeight,
  kHiddenWeight,
  kInputBias,
  kHiddenBias
};
/// The tensors that it keeps.
enum LayerKept : std::uint8_t { kBatchSizes, kGates, kPrevious, kExtra };

Recurrence recurrence_of(const FusedCall& call) {
  const auto& sizes = call.kept[kBatchSizes];
  return {.cell = static_cast<Cell>(call.numbers[0]),
          .width = call.inputs[kHidden].size(1),
          .batch_sizes = {sizes.const_data_ptr<Index>(), static_cast<std::size_t>(sizes.numel())},
          .is_reverse = call.numbers[1] != 0,
          .hidden_weight = floats_of(call.inputs[kHiddenWeight])};
}

Tensor multiplied(const Tensor& left, const Tensor& right, const Tensor& bias = {}) {
  auto out = new_floats({left.size(0), right.size(1)});
  multiply({.rows = left.size(0),
            .columns = right.size(1),
            .depth = left.size(1),
            .left = matrix_of(left),
            .right = matrix_of(right),
            .out = {floats_in(out), right.size(1)},
            .start = {floats_of(bias), 0}});
  return out;
}

Tensor sum_of_rows(const Tensor& matrix) {
  auto sums = new_floats({matrix.size(1)});
  sum_rows(floats_of(matrix), matrix.size(0), matrix.size(1), floats_in(sums));
  return sums;
}

Tensor dense_copy(const Tensor& tensor) {
  return tensor.defined() ? tensor.clone(at::MemoryFormat::Contiguous) : tensor;
}

Tensors step_in_stock(Cell cell, const Tensor& rows, const Tensors& states, const Tensors& inputs) {
  const auto call = [&](auto function, const auto& state) {
    return function(rows, state, inputs[kInputWeight], inputs[kHiddenWeight], inputs[kInputBias],
                    inputs[kHiddenBias]);
  };
  if (cell == Cell::lstm) {
    const auto [hidden, cell_state] = call(at::lstm_cell, states);
    return {hidden, cell_state};
  }
  const auto plain = cell == Cell::tanh ? at::rnn_tanh_cell : at::rnn_relu_cell;
  return {call(cell == Cell::gru ? at::gru_cell : plain, states[0])};
}

Tensors layer_in_stock(const FusedCall& call) {
  const auto layer = recurrence_of(call);
  auto steps =
      call.inputs[kRows].split_with_sizes({layer.batch_sizes.data(), layer.batch_sizes.size()});
  Tensors states = {call.inputs[kHidden], call.inputs[kCellState]};
  states.resize(layer.cell == Cell::lstm ? 2 : 1);
  for (std::size_t i = 0; i < steps.size(); ++i) {
    auto& step = steps[layer.is_reverse ? steps.size() - 1 - i : i];
    Tensors active;
    for (const auto& state : states) {
      active.push_back(state.slice(0, 0, step.size(0)));
    }
    active = step_in_stock(layer.cell, step, active, call.inputs);
    for (std::size_t j = 0; j < states.size(); ++j) {
      states[j] = at::cat({active[j], states[j].slice(0, step.size(0))});
    }
    step = active[0];
  }
  states.insert(states.begin(), at::cat(steps));
  return states;
}

std::optional<Tensors> layer_backward(const FusedCall& call, const Tensors& grads,
                                      const Wanted& wanted) {
  const auto layer = recurrence_of(call);
  const auto& kept = call.kept;
  const auto grad_output = grads[0].contiguous();
  const auto of_inputs = new_floats(kept[kGates].sizes());
  const auto of_hiddens = layer.cell == Cell::gru ? new_floats(of_inputs.sizes()) : of_inputs;
  Tensors results(wanted.size());
  results[kHidden] = dense_copy(grads[1]);
  results[kCellState] = layer.cell == Cell::lstm ? dense_copy(grads[2]) : Tensor();
  recur_backward(layer,
                 {.gates = floats_of(kept[kGates]),
                  .previous = floats_of(kept[kPrevious]),
                  .extra = floats_of(kept[kExtra])},
                 floats_of(grad_output),
                 {.hidden = floats_in(results[kHidden]), .cell = floats_in(results[kCellState])},
                 floats_in(of_inputs), floats_in(of_hiddens));
  const auto give = [&](LayerInput input, auto gradient) {
    results[input] = wanted[input] ? gradient() : Tensor();
  };
  give(kRows, [&] { return multiplied(of_inputs, call.inputs[kInputWeight]); });
  give(kInputWeight, [&] { return multiplied(of_inputs.t(), call.inputs[kRows]); });
  give(kHiddenWeight, [&] { return multiplied(of_hiddens.t(), kept[kPrevious]); });
  give(kInputBias, [&] { return sum_of_rows(of_inputs); });
  give(kHiddenBias, [&] { return sum_of_rows(of_hiddens); });
  return results;
}

constexpr FusedOperator kRecurrentLayer{.backward = layer_backward, .in_stock = layer_in_stock};

/// Fills the call's tape, and returns the output and the last states.
Tensors layer_forward(FusedCall& call) {
  const at::NoGradGuard no_grad;
  const auto layer = recurrence_of(call);
  const auto& inputs = call.inputs;
  const std::array sizes = {inputs[kRows].size(0), layer.width};
  call.kept.push_back(multiplied(inputs[kRows], inputs[kInputWeight].t(), inputs[kInputBias]));
  call.kept.push_back(new_floats(sizes));
  call.kept.push_back(new_floats_if(gates_of(layer.cell) > 1, sizes));
  Tensors results = {new_floats(sizes), dense_copy(inputs[kHidden]),
                     dense_copy(inputs[kCellState])};
  recur(layer, floats_of(inputs[kHiddenBias]),
        {.hidden = floats_in(results[1]), .cell = floats_in(results[2])},
        {.gates = floats_in(call.kept[kGates]),
         .previous = floats_in(call.kept[kPrevious]),
         .extra = floats_in(call.kept[kExtra])},
        floats_in(results[0]));
  results.resize(layer.cell == Cell::lstm ? 3 : 2);
  return results;
}

/// A call of several layers, whose input has been packed into rows.
class RecurrentStack {
 public:
  explicit RecurrentStack(const RecurrentCall& call)
      : call_(call),
        directions_(call.is_bidirectional ? 2 : 1),
        each_(call.has_biases ? 4 : 2),
        is_packed_(call.batch_sizes.defined()),
        by_time_(call.is_batch_first ? call.input.transpose(0, 1) : call.input),
        batch_sizes_(is_packed_ ? dense_copy(call.batch_sizes)
                                : at::full({by_time_.size(0)}, by_time_.size(1), at::kLong)) {}

  /// Returns whether all sizes are as torch demands, without projections.
  bool is_valid() const {
    const std::span sizes(batch_sizes_.const_data_ptr<Index>(), batch_sizes_.numel());
    const Index count = call_.layers * directions_;
    const Index width = call_.states[0].size(2);
    const auto fits = [&](const Tensor& state) {
      return state.sizes() == at::IntArrayRef({count, sizes[0], width});
    };
    if (!std::ranges::is_sorted(sizes, std::greater()) || sizes.back() < 1 ||
        std::reduce(sizes.begin(), sizes.end()) * by_time_.size(-1) != by_time_.numel() ||
        !std::ranges::all_of(call_.states, fits) || std::ssize(call_.parameters) != count * each_) {
      return false;
    }
    const Index gates = gates_of(call_.cell) * width;
    for (Index i = 0; i < count * each_; ++i) {
      const Index features = i < directions_ * each_ ? by_time_.size(-1) : directions_ * width;
      const auto expected = i % each_ >= 2 ? std::vector{gates}
                                           : std::vector{gates, i % each_ == 0 ? features : width};
      if (call_.parameters[i].sizes() != expected || !call_.parameters[i].is_contiguous()) {
        return false;
      }
    }
    return true;
  }

  /// Returns false for one step from a fixed state, where torch may not save the hidden weights.
  bool saves_as_stock() const {
    return batch_sizes_.numel() > 1 || !c10::GradMode::is_enabled() ||
           call_.states[0].requires_grad();
  }

  Tensors run() const {
    auto rows = dense_copy(by_time_).view({-1, by_time_.size(-1)});
    std::vector<Tensors> last_states(call_.states.size());
    for (Index layer = 0; layer < call_.layers; ++layer) {
      rows = run_layer(layer, rows, last_states);
      if (call_.dropout != 0 && call_.training && layer + 1 < call_.layers) {
        rows = at::dropout(rows, call_.dropout, /*train=*/true);
      }
    }
    if (!is_packed_) {
      rows = at::_unsafe_view(rows, {by_time_.size(0), by_time_.size(1), rows.size(1)});
    }
    Tensors results = {call_.is_batch_first ? rows.transpose_(0, 1) : rows};
    for (const auto& states : last_states) {
      results.push_back(at::stack(states));
    }
    return results;
  }

 private:
  Tensor run_layer(Index layer, const Tensor& rows, std::vector<Tensors>& last_states) const {
    Tensors outputs;
    for (Index direction = 0; direction < directions_; ++direction) {
      const Index number = (layer * directions_) + direction;
      FusedCall call{
          .inputs = {rows, dense_copy(call_.states[0][number]),
                     call_.cell == Cell::lstm ? dense_copy(call_.states[1][number]) : Tensor()},
          .kept = {batch_sizes_},
          .numbers = {static_cast<double>(call_.cell), static_cast<double>(direction)}};
      const auto parameters = call_.parameters.slice(number * each_, each_);
      call.inputs.insert(call.inputs.end(), parameters.begin(), parameters.end());
      call.inputs.resize(kHiddenBias + 1);
      auto computed = layer_forward(call);
      const auto results = with_node(kRecurrentLayer, std::move(computed), call);
      outputs.push_back(results[0]);
      for (std::size_t i = 0; i < last_states.size(); ++i) {
        last_states[i].push_back(results[1 + i]);
      }
    }
    return directions_ == 1 ? outputs[0] : at::cat(outputs, 1);
  }

  RecurrentCall call_;
  Index directions_;
  Index each_;  ///< The parameters of each layer and direction.
  bool is_packed_;
  Tensor by_time_;
  Tensor batch_sizes_;
};

}  // namespace

Attempt<Tensors> recurrent_layers(const RecurrentCall& call) {
  const bool is_packed = call.batch_sizes.defined();
  const auto is_state = [](const Tensor& state) { return has_values(state, 3); };
  if (!has_values(call.input, is_packed ? 2 : 3) ||
      (is_packed && (!has_values(call.batch_sizes, 1) || call.batch_sizes.dtype() != at::kLong)) ||
      call.states.size() != (call.cell == Cell::lstm ? 2 : 1) ||
      !std::ranges::all_of(call.states, is_state) || std::isnan(call.dropout) || call.dropout < 0 ||
      call.dropout > 1) {
    return Declined{};
  }
  if (at::autocast::is_autocast_enabled(at::kCPU) || !are_fp32(call.input) ||
      !std::ranges::all_of(call.states, are_fp32<Tensor>) ||
      !std::ranges::all_of(call.parameters, are_fp32<Tensor>)) {
    return kNotFp32;
  }
  const RecurrentStack stack(call);
  return stack.is_valid() && stack.saves_as_stock() ? Attempt<Tensors>(stack.run()) : Declined{};
}

}  // namespace autotrainer::kernels

// Runs a recurrent layer with one product and one pass over its gates for each step.

#include "kernels/vector/recurrence.h"

#include <numeric>
#include <vector>

#include "kernels/vector/product.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "kernels/vector/recurrence.cpp"
#include <hwy/foreach_target.h>

#include "kernels/vector/math-inl.h"

HWY_BEFORE_NAMESPACE();
namespace autotrainer::kernels::HWY_NAMESPACE {
namespace {

/// Returns the pointers of a tape at one of its rows.
template <typename Float>
Tape<Float> row_of(const Tape<Float>& tape, const Recurrence& layer, Index row) {
  return {.gates = tape.gates + (row * gates_of(layer.cell) * layer.width),
          .previous = tape.previous + (row * layer.width),
          .extra = tape.extra != nullptr ? tape.extra + (row * layer.width) : nullptr};
}

States row_of(const States& states, Index row, Index width) {
  return {.hidden = states.hidden + (row * width),
          .cell = states.cell != nullptr ? states.cell + (row * width) : nullptr};
}

/// Takes one sequence through one step. `projected` is the product of its hidden state.
template <Cell kCell>
void step_forward(Index width, const float* projected, States state, Tape<float> tape,
                  float* output) {
  for_each_vector(width, [&](Index i, auto lanes) VECTOR_LAMBDA {
    const auto sum = [&](Index gate) VECTOR_LAMBDA {
      return lanes.load(tape.gates + (gate * width) + i) +
             lanes.load(projected + (gate * width) + i);
    };
    const auto keep = [&](Index gate, Vector values) VECTOR_LAMBDA {
      lanes.store(values, tape.gates + (gate * width) + i);
      return values;
    };
    auto hidden = lanes.load(state.hidden + i);
    lanes.store(hidden, tape.previous + i);
    if constexpr (kCell == Cell::gru) {
      const auto reset = keep(0, sigmoid_of(sum(0)));
      const auto update = keep(1, sigmoid_of(sum(1)));
      const auto recalled = lanes.load(projected + (2 * width) + i);
      const auto input = lanes.load(tape.gates + (2 * width) + i);
      const auto fresh = keep(2, tanh_of(hn::MulAdd(reset, recalled, input)));
      lanes.store(recalled, tape.extra + i);
      hidden = hn::MulAdd(hidden - fresh, update, fresh);
    } else if constexpr (kCell == Cell::lstm) {
      const auto before = lanes.load(state.cell + i);
      const auto added = keep(0, sigmoid_of(sum(0))) * keep(2, tanh_of(sum(2)));
      const auto cell = hn::MulAdd(keep(1, sigmoid_of(sum(1))), before, added);
      lanes.store(before, tape.extra + i);
      lanes.store(cell, state.cell + i);
      hidden = keep(3, sigmoid_of(sum(3))) * tanh_of(cell);
    } else if constexpr (kCell == Cell::tanh) {
      hidden = keep(0, tanh_of(sum(0)));
    } else {
      hidden = keep(0, hn::IfThenZeroElse(hn::Le(sum(0), zeros()), sum(0)));
    }
    lanes.store(hidden, state.hidden + i);
    lanes.store(hidden, output + i);
  });
}

HWY_INLINE Vector sigmoid_slope(Vector value) { return value * (all(1) - value); }
HWY_INLINE Vector tanh_slope(Vector value) { return hn::NegMulAdd(value, value, all(1)); }

/// Takes one sequence back through one step. It leaves in `grads.hidden` the part of that gradient
/// which does not pass through the weights.
template <Cell kCell>
void step_backward(Index width, Tape<const float> tape, const float* grad_output, States grads,
                   float* grad_inputs, float* grad_hiddens) {
  for_each_vector(width, [&](Index i, auto lanes) VECTOR_LAMBDA {
    const auto gate = [&](Index number)
                          VECTOR_LAMBDA { return lanes.load(tape.gates + (number * width) + i); };
    const auto give = [&](Index number, Vector values) VECTOR_LAMBDA {
      lanes.store(values, grad_inputs + (number * width) + i);
      return values;
    };
    const auto grad = lanes.load(grads.hidden + i) + lanes.load(grad_output + i);
    auto direct = zeros();
    if constexpr (kCell == Cell::gru) {
      const auto fresh = give(2, grad * (all(1) - gate(1)) * tanh_slope(gate(2)));
      const auto gap = lanes.load(tape.previous + i) - gate(2);
      const auto reset = give(0, fresh * lanes.load(tape.extra + i) * sigmoid_slope(gate(0)));
      lanes.store(reset, grad_hiddens + i);
      lanes.store(give(1, grad * gap * sigmoid_slope(gate(1))), grad_hiddens + width + i);
      lanes.store(fresh * gate(0), grad_hiddens + (2 * width) + i);
      direct = grad * gate(1);
    } else if constexpr (kCell == Cell::lstm) {
      const auto before = lanes.load(tape.extra + i);
      const auto shown = tanh_of(hn::MulAdd(gate(1), before, gate(0) * gate(2)));
      const auto cell = hn::MulAdd(grad * gate(3), tanh_slope(shown), lanes.load(grads.cell + i));
      give(0, cell * gate(2) * sigmoid_slope(gate(0)));
      give(1, cell * before * sigmoid_slope(gate(1)));
      give(2, cell * gate(0) * tanh_slope(gate(2)));
      give(3, grad * shown * sigmoid_slope(gate(3)));
      lanes.store(cell * gate(1), grads.cell + i);
    } else if constexpr (kCell == Cell::tanh) {
      give(0, grad * tanh_slope(gate(0)));
    } else {
      give(0, hn::IfThenZeroElse(hn::Le(gate(0), zeros()), grad));
    }
    lanes.store(direct, grads.hidden + i);
  });
}

/// Calls `step(sequences, row)` for each step, where `row` is the tape's row of sequence 0.
///
/// Sequences are independent. So with small weights each thread takes some of them through all
/// steps, and waits for no other. With large ones all threads share each step.
template <typename Step>
void for_each_step(const Recurrence& layer, bool from_the_end, Step step) {
  constexpr Index kSmallWeights = Index{320} * 1024;
  const auto sizes = layer.batch_sizes;
  std::vector<Index> firsts(sizes.size() + 1);
  std::partial_sum(sizes.begin(), sizes.end(), firsts.begin() + 1);
  const Index weights = gates_of(layer.cell) * layer.width * layer.width;
  const Index cost = firsts.back() * (cost_of_product(1, 1, weights) + (8 * layer.width));
  in_parts(weights <= kSmallWeights ? parts_for(sizes[0], cost) : 1, sizes[0], [&](Share own) {
    for (std::size_t i = 0; i < sizes.size(); ++i) {
      const std::size_t time = from_the_end ? sizes.size() - 1 - i : i;
      if (own.begin < sizes[time]) {
        step(Share{.begin = own.begin, .end = std::min(own.end, sizes[time])}, firsts[time]);
      }
    }
  });
}

template <typename Visit>
void for_each_sequence(Share sequences, Index gate_floats, Visit visit) {
  in_parallel(sequences.size(), 4 * sequences.size() * gate_floats, [&](Share own) {
    for (Index i = own.begin; i < own.end; ++i) {
      visit(sequences.begin + i);
    }
  });
}

}  // namespace

void run_forward(const Recurrence& layer, const float* hidden_bias, States states, Tape<float> tape,
                 float* output) {
  constexpr std::array kSteps = {step_forward<Cell::tanh>, step_forward<Cell::relu>,
                                 step_forward<Cell::gru>, step_forward<Cell::lstm>};
  const auto step = kSteps.at(static_cast<std::size_t>(layer.cell));
  const Index width = layer.width;
  const Index gates = gates_of(layer.cell) * width;
  const Panels weights({layer.hidden_weight, 1, width}, width, gates);
  const Scratch memory(layer.batch_sizes[0] * spread_stride(gates));
  const Rows projected{memory.data(), spread_stride(gates)};
  for_each_step(layer, layer.is_reverse, [&](Share sequences, Index first) {
    weights.multiply(sequences.size(), {states.hidden + (sequences.begin * width), width},
                     projected.from(sequences.begin, 0), {hidden_bias, 0});
    for_each_sequence(sequences, gates, [&](Index i) {
      step(width, projected.row(i), row_of(states, i, width), row_of(tape, layer, first + i),
           output + ((first + i) * width));
    });
  });
}

void run_backward(const Recurrence& layer, Tape<const float> tape, const float* grad_output,
                  States grads, float* grad_inputs, float* grad_hiddens) {
  constexpr std::array kSteps = {step_backward<Cell::tanh>, step_backward<Cell::relu>,
                                 step_backward<Cell::gru>, step_backward<Cell::lstm>};
  const auto step = kSteps.at(static_cast<std::size_t>(layer.cell));
  const Index width = layer.width;
  const Index gates = gates_of(layer.cell) * width;
  const Panels weights({layer.hidden_weight, width}, gates, width);
  for_each_step(layer, !layer.is_reverse, [&](Share sequences, Index first) {
    for_each_sequence(sequences, gates, [&](Index i) {
      const Index row = first + i;
      step(width, row_of(tape, layer, row), grad_output + (row * width), row_of(grads, i, width),
           grad_inputs + (row * gates), grad_hiddens + (row * gates));
    });
    const Rows hidden{grads.hidden + (sequences.begin * width), width};
    weights.multiply(sequences.size(), {grad_hiddens + ((first + sequences.begin) * gates), gates},
                     hidden, hidden.read());
  });
}

}  // namespace autotrainer::kernels::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace autotrainer::kernels {

HWY_EXPORT(run_forward);
HWY_EXPORT(run_backward);

void recur(const Recurrence& layer, const float* hidden_bias, States states, Tape<float> tape,
           float* output) {
  HWY_DYNAMIC_DISPATCH(run_forward)(layer, hidden_bias, states, tape, output);
}

void recur_backward(const Recurrence& layer, Tape<const float> tape, const float* grad_output,
                    States grads, float* grad_inputs, float* grad_hiddens) {
  HWY_DYNAMIC_DISPATCH(run_backward)(layer, tape, grad_output, grads, grad_inputs, grad_hiddens);
}

}  // namespace autotrainer::kernels
#endif

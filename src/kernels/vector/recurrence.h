#pragma once

// The steps through time of one direction of one recurrent layer, in fp32.
//
// Sequences are packed: the rows of each step follow those of the step before, and the sequences
// that go on are always the first ones of the batch.

#include <cstdint>
#include <span>

#include "kernels/vector/matrix.h"

namespace autotrainer::kernels {

enum class Cell : std::uint8_t { tanh, relu, gru, lstm };

constexpr Index gates_of(Cell cell) { return cell == Cell::lstm ? 4 : cell == Cell::gru ? 3 : 1; }

struct Recurrence {
  Cell cell = Cell::tanh;
  Index width = 0;  ///< That of the hidden state.
  std::span<const Index> batch_sizes;
  bool is_reverse = false;
  const float* hidden_weight = nullptr;
};

/// What the backward pass needs of each row.
template <typename Float>
struct Tape {
  Float* gates = nullptr;     ///< The activated gates.
  Float* previous = nullptr;  ///< The hidden state that the step began with.
  /// For a GRU the hidden part of the new gate, and for an LSTM the cell state before the step.
  Float* extra = nullptr;
};

/// The hidden and cell states of the batch, or their gradients. A pass updates them in place.
struct States {
  float* hidden = nullptr;
  float* cell = nullptr;
};

/// Runs all steps. The tape's gates begin as the projected inputs. The bias may be null.
void recur(const Recurrence& layer, const float* hidden_bias, States states, Tape<float> tape,
           float* output);

/// Computes the gradients of the projected inputs and of the projected hidden states. Those are
/// the same array unless the cell is a GRU.
void recur_backward(const Recurrence& layer, Tape<const float> tape, const float* grad_output,
                    States grads, float* grad_inputs, float* grad_hiddens);

}  // namespace autotrainer::kernels

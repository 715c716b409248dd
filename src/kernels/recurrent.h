#pragma once

// Kernels for torch's recurrent layers in fp32. They run above autograd, and make one node for each
// layer and direction.

#include "kernels/operands.h"
#include "kernels/vector/recurrence.h"

namespace autotrainer::kernels {

/// The arguments of `at::gru` and its kin.
struct RecurrentCall {
  Cell cell = Cell::tanh;
  at::Tensor input;
  at::Tensor batch_sizes;  ///< It is undefined unless the input is packed.
  at::TensorList states;   ///< The hidden state, and for an LSTM the cell state.
  at::TensorList parameters;
  bool has_biases = true;
  Index layers = 1;
  double dropout = 0;
  bool training = false;
  bool is_bidirectional = false;
  bool is_batch_first = false;
};

/// Returns the output, and then the last of each state.
Attempt<std::vector<at::Tensor>> recurrent_layers(const RecurrentCall& call);

}  // namespace autotrainer::kernels

// The technique "fused_rnn": each layer of a GRU, an LSTM or a plain RNN is one autograd node.

#include <ATen/core/Tensor.h>
#include <ATen/ops/gru_ops.h>
#include <ATen/ops/lstm_ops.h>
#include <ATen/ops/rnn_relu_ops.h>
#include <ATen/ops/rnn_tanh_ops.h>

#include "kernels/recurrent.h"
#include "speed/replace_operator.h"

namespace autotrainer::fused_rnn_technique {
namespace {

using at::Tensor;
using at::TensorList;
using kernels::Cell;
using Hidden = const Tensor&;

template <Cell kCell>
using Results = std::conditional_t<kCell == Cell::lstm, std::tuple<Tensor, Tensor, Tensor>,
                                   std::tuple<Tensor, Tensor>>;

template <Cell kCell>
Attempt<Results<kCell>> run(const kernels::RecurrentCall& call) {
  const auto outcome = kernels::recurrent_layers(call);
  if (outcome.index() == 0) {
    return std::get<0>(outcome);
  }
  const auto& results = std::get<1>(outcome);
  if constexpr (kCell == Cell::lstm) {
    return std::tuple(results[0], results[1], results[2]);
  } else {
    return std::tuple(results[0], results[1]);
  }
}

template <Cell kCell, typename States>
Attempt<Results<kCell>> padded(const Tensor& input, States states, TensorList parameters,
                               bool has_biases, std::int64_t layers, double dropout, bool training,
                               bool is_bidirectional, bool is_batch_first) {
  return run<kCell>({kCell,
                     input,
                     {},
                     states,
                     parameters,
                     has_biases,
                     layers,
                     dropout,
                     training,
                     is_bidirectional,
                     is_batch_first});
}

template <Cell kCell, typename States>
Attempt<Results<kCell>> packed(const Tensor& rows, const Tensor& batch_sizes, States states,
                               TensorList parameters, bool has_biases, std::int64_t layers,
                               double dropout, bool training, bool is_bidirectional) {
  return run<kCell>({kCell, rows, batch_sizes, states, parameters, has_biases, layers, dropout,
                     training, is_bidirectional});
}

// NOLINTNEXTLINE(bugprone-throwing-static-initialization)
[[maybe_unused]] const auto& registered = register_kernels(
    {
        .key = "fused_rnn",
        .summary = "Runs each layer of a GRU, an LSTM or a plain RNN as one node, packed or not.",
        .serves = Serves::operators,
        .exactness = Exactness::rounding,
        .guard = "Its operands are in fp32, autocast is off, and an LSTM has no projections.",
        .order = 31,
        .offer =
            [](const SearchContext& context) { return offer_kernels("fused_rnn", context, true); },
    },
    {replace_operator<at::_ops::gru_input, Level::autograd>(padded<Cell::gru, Hidden>),
     replace_operator<at::_ops::gru_data, Level::autograd>(packed<Cell::gru, Hidden>),
     replace_operator<at::_ops::rnn_tanh_input, Level::autograd>(padded<Cell::tanh, Hidden>),
     replace_operator<at::_ops::rnn_tanh_data, Level::autograd>(packed<Cell::tanh, Hidden>),
     replace_operator<at::_ops::rnn_relu_input, Level::autograd>(padded<Cell::relu, Hidden>),
     replace_operator<at::_ops::rnn_relu_data, Level::autograd>(packed<Cell::relu, Hidden>),
     replace_operator<at::_ops::lstm_input, Level::autograd>(padded<Cell::lstm, TensorList>),
     replace_operator<at::_ops::lstm_data, Level::autograd>(packed<Cell::lstm, TensorList>)});

}  // namespace
}  // namespace autotrainer::fused_rnn_technique

// The kernels for matrices and sequences agree with float64 on every instruction set, and stay
// within their memory.

#include "kernels/activations.h"
#include "kernels/attentions.h"
#include "kernels/bernoulli.h"
#include "kernels/clipping.h"
#include "kernels/cross_entropy.h"
#include "kernels/dropout.h"
#include "kernels/matmul.h"
#include "kernels/norms.h"
#include "kernels/recurrent.h"
#include "kernels/vector/update.h"
#include "random_calls.h"

namespace kernel_tests {
namespace kernels = autotrainer::kernels;

TEST_CASE("matrix products") {
  on_every_target(18, [](Dice& dice) {
    const auto side = [&] { return dice.between(1, dice.between(0, 2) == 0 ? 800 : 70); };
    const auto left = dice.values({side(), side()});
    const auto right = dice.values({left.size(1), side()});
    const auto bias = at::randn({right.size(1)});
    const auto exact = left.to(at::kDouble).mm(right.to(at::kDouble));
    check_close({served(kernels::mm(left, right)), served(kernels::addmm(bias, left, right, 1, 1)),
                 served(kernels::bmm(left.expand({2, -1, -1}), right.expand({2, -1, -1})))[1]},
                {exact, exact + bias, exact});
  });
}

TEST_CASE("activations, and the norm for clipping") {
  on_every_target(4, [](Dice& dice) {
    const auto input = 4 * at::randn({dice.between(1, 40'000)});
    const auto slope = at::randn_like(input);
    const auto exact = input.to(at::kDouble);
    using kernels::Activation;
    check_close({served(kernels::activated(Activation::tanh, input)),
                 served(kernels::activated(Activation::sigmoid, input)),
                 served(kernels::whole_norm(input, 2, std::nullopt, false, {}))},
                {exact.tanh(), exact.sigmoid(), exact.norm()});
    check_passes(served(kernels::activated(Activation::silu, input)), slope,
                 {served(kernels::silu_backward(slope, input))},
                 [](const Tensors& each) { return at::silu(each[0]); }, {input});
    for (const auto* way : {"none", "tanh"}) {
      check_passes(served(kernels::gelu(input, way)), slope,
                   {served(kernels::gelu_backward(slope, input, way))},
                   [&](const Tensors& each) { return at::gelu(each[0], way); }, {input});
    }
  });
}

TEST_CASE("layer norm and RMS norm") {
  on_every_target(6, [](Dice& dice) {
    const Index width = dice.between(4, 2200);
    const auto input = at::randn({dice.between(1, 40), width});
    const auto weight = at::randn({width});
    const auto bias = at::randn({width});
    const auto slope = dice.values(input.sizes());
    const auto [output, means, scales] =
        served(kernels::layer_norm(input, width, weight, bias, 1e-5));
    const auto gradients = kernels::layer_norm_backward(slope, input, width, means, scales, weight,
                                                        bias, {true, true, true});
    check_passes(
        output, slope, listed(served(gradients)),
        [&](const Tensors& each) { return at::layer_norm(each[0], width, each[1], each[2]); },
        {input, weight, bias});
    check_layer(
        [&](auto& each) {
          return Tensors{served(kernels::rms_norm(each[0], width, each[1], 0.1))};
        },
        [&](auto& each) { return Tensors{at::rms_norm(each[0], width, each[1], 0.1)}; },
        {input, weight});
  });
}

TEST_CASE("cross-entropy") {
  on_every_target(4, [](Dice& dice) {
    const auto logits = dice.values({dice.between(1, 40), dice.between(2, 3000)});
    const auto targets = at::randint(logits.size(1), {logits.size(0)}, at::kLong);
    const auto reduction = dice.between(0, 2);
    check_layer(
        [&](auto& each) {
          return Tensors{served(kernels::cross_entropy(each[0], targets, {}, reduction, -100, 0))};
        },
        [&](auto& each) {
          return Tensors{at::cross_entropy_loss(each[0], targets, {}, reduction)};
        },
        {logits});
  });
}

TEST_CASE("dropout, and attention with it") {
  if (!autotrainer::bernoulli_matches_torch()) {
    return;
  }
  on_every_target(9, [](Dice& dice) {
    const auto query =
        at::randn({2, dice.between(1, 3), dice.between(1, 110), dice.between(1, 40)});
    const auto key = at::randn({2, query.size(1), dice.between(1, 110), query.size(3)});
    const auto value = at::randn({2, query.size(1), key.size(2), dice.between(1, 70)});
    const bool is_causal = dice.flip();
    Tensors operands = {query, key, value, at::randn({query.size(2), key.size(2)})};
    operands.resize(is_causal ? 3 : 4);
    const auto mask = [&](const Tensors& each) {
      return is_causal ? std::nullopt : std::optional(each[3]);
    };
    check_layer(
        [&](auto& each) {
          return Tensors{served(kernels::attention_with_dropout(
              each[0], each[1], each[2], mask(each), 0.2, is_causal, {}, false))};
        },
        [&](auto& each) {
          return Tensors{at::scaled_dot_product_attention(each[0], each[1], each[2], mask(each),
                                                          0.2, is_causal)};
        },
        operands);
    for (const auto type : {at::kFloat, at::kBFloat16}) {
      reseed(1);
      const auto ours = served(kernels::dropout(value.to(type), 0.3, true));
      reseed(1);
      CHECK(ours.equal(at::dropout(value.to(type), 0.3, true)));
    }
  });
}

TEST_CASE("recurrent layers") {
  on_every_target(12, [](Dice& dice) {
    using kernels::Cell;
    const auto cell = static_cast<Cell>(dice.between(0, 3));
    const Index width = dice.between(0, 5) == 0 ? 340 : dice.between(1, 70);
    const Index gates = kernels::gates_of(cell) * width;
    const auto sizes =
        std::get<0>(at::randint(1, 20, {dice.between(1, 6)}, at::kLong).sort(0, true));
    const auto state = [&] { return at::randn({2, sizes[0].item<Index>(), width}); };
    const Index states = cell == Cell::lstm ? 2 : 1;
    Tensors operands = {at::randn({sizes.sum().item<Index>(), 5}), state(), state()};
    operands.resize(1 + states);
    for (int direction = 0; direction < 2; ++direction) {
      operands.insert(operands.end(), {at::randn({gates, 5}), at::randn({gates, width}) / width,
                                       at::randn({gates}), at::randn({gates})});
    }
    const auto ours = [&](at::TensorList each) {
      return served(kernels::recurrent_layers({.cell = cell,
                                               .input = each[0],
                                               .batch_sizes = sizes,
                                               .states = each.slice(1, states),
                                               .parameters = each.slice(1 + states),
                                               .is_bidirectional = true}));
    };
    const auto stock = [&](at::TensorList each) {
      const auto weights = each.slice(1 + states);
      if (cell == Cell::lstm) {
        return listed(at::lstm(each[0], sizes, each.slice(1, 2), weights, true, 1, 0, true, true));
      }
      const auto plain =
          cell == Cell::tanh ? at::_ops::rnn_tanh_data::call : at::_ops::rnn_relu_data::call;
      const auto layer = cell == Cell::gru ? at::_ops::gru_data::call : plain;
      return listed(layer(each[0], sizes, each[1], weights, true, 1, 0, true, true));
    };
    check_layer(ours, stock, operands);
  });
}

// torch's own table of optimizer inputs checks the formulas. This checks that no element depends on
// its place in a vector or on its thread.
TEST_CASE("an update of whole parameters equals that of each element alone") {
  on_every_target(16, [](Dice& dice) {
    const kernels::RuleOptions options{.rule = static_cast<kernels::Rule>(dice.between(0, 7)),
                                       .lr = 0.1,
                                       .weight_decay = 0.1,
                                       .eps = 0.1,
                                       .momentum = 0.5,
                                       .betas = {0.9, 0.99},
                                       .etas = {0.5, 1.2},
                                       .step_sizes = {0.2, 0.9}};
    const Index count = dice.between(1, 20'000);
    const auto start = at::rand({4, count});
    const auto updated = [&](Index size) {
      Tensors rows = {start[0].clone(), start[1].clone(), start[2].clone(), start[3].clone()};
      std::vector<float> scalars(2 * count, 0.5F);
      std::vector<kernels::UpdatedParameter> parameters;
      for (Index i = 0; i < count; i += size) {
        const auto at = [&](int row) { return kernels::floats_in(rows[row]) + i; };
        parameters.push_back({.count = size,
                              .values = at(0),
                              .gradient = at(1),
                              .state = {at(2), at(3)},
                              .step = 9,
                              .scalars = {&scalars[i], &scalars[count + i]}});
      }
      kernels::update_in_one_pass(options, parameters);
      return rows;
    };
    const auto whole = updated(count);
    CHECK_FALSE(whole[0].equal(start[0]));
    check_close(whole, updated(1));
  });
}

}  // namespace kernel_tests

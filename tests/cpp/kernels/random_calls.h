#pragma once

// Runs seeded random calls of a kernel on every instruction set, and compares them with float64.

#include <ATen/ATen.h>
#include <ATen/CPUGeneratorImpl.h>
#include <ATen/Parallel.h>
#include <hwy/targets.h>
#include <torch/csrc/autograd/autograd.h>

#include <functional>
#include <random>

#include "catch.h"
#include "kernels/fused_node.h"
#include "kernels/operands.h"

namespace kernel_tests {

using at::Tensor;
using autotrainer::kernels::Index;
using autotrainer::kernels::Tensors;

class Dice {
 public:
  explicit Dice(unsigned seed) : engine_(seed) {}

  Index between(Index least, Index most) {
    return least + static_cast<Index>(engine_() % static_cast<unsigned>(most - least + 1));
  }
  bool flip() { return between(0, 1) == 1; }
  /// Returns values in either layout of images, or in either order of a matrix.
  Tensor values(at::IntArrayRef sizes) {
    const auto plain = at::randn(sizes);
    if (sizes.size() == 4 && flip()) {
      return plain.contiguous(at::MemoryFormat::ChannelsLast);
    }
    return sizes.size() == 2 && flip() ? plain.t().contiguous().t() : plain;
  }

 private:
  std::mt19937 engine_;
};

inline void reseed(unsigned seed) {
  auto generator = at::detail::getDefaultCPUGenerator();
  generator.set_current_seed(seed);
}

/// Runs `test` on each instruction set of this machine, with one to three threads.
inline void on_every_target(unsigned rounds, const std::function<void(Dice&)>& test) {
  const auto supported = hwy::SupportedTargets();
  for (const auto target : {HWY_AVX3, HWY_AVX2, HWY_NEON, HWY_EMU128 | HWY_SCALAR}) {
    // Code without vectors is slow under the sanitizers, and has no partial vectors to get wrong.
    const bool has_vectors = (target & HWY_SCALAR) == 0;
    for (unsigned seed = 0; (supported & target) != 0 && seed < (has_vectors ? rounds : 1);
         ++seed) {
      CAPTURE(target, seed);
      hwy::SetSupportedTargetsForTest(target);
      at::set_num_threads(1 + static_cast<int>(seed % 3));
      reseed(seed);
      Dice dice(seed);
      test(dice);
    }
  }
  hwy::SetSupportedTargetsForTest(0);
}

template <typename Result>
Result served(const std::variant<autotrainer::Declined, Result>& attempt) {
  REQUIRE(attempt.index() == 1);
  return std::get<1>(attempt);
}

template <typename... Each>
Tensors listed(const std::tuple<Each...>& results) {
  return std::apply([](auto&... each) { return Tensors{each...}; }, results);
}

inline void check_close(const Tensors& ours, const Tensors& exact) {
  REQUIRE(ours.size() == exact.size());
  for (std::size_t i = 0; i < ours.size(); ++i) {
    CAPTURE(i);
    REQUIRE(ours[i].sizes() == exact[i].sizes());
    const auto scale = std::max(1.0, exact[i].abs().max().item<double>());
    CHECK((ours[i] - exact[i]).abs().max().item<double>() <= 3e-5 * scale);
  }
}

using Layer = std::function<Tensors(const Tensors&)>;

/// Returns a layer's results, and then the gradients that the first one's slope gives.
inline Tensors both_passes(const Layer& layer, const Tensors& operands, at::ScalarType type,
                           const Tensor& slope = {}) {
  Tensors leaves;
  for (const auto& operand : operands) {
    leaves.push_back(operand.detach().to(type).requires_grad_());
  }
  reseed(7);
  auto results = layer(leaves);
  const auto given = slope.defined() ? slope : at::randn(results[0].sizes());
  const auto gradients = torch::autograd::grad({results[0]}, leaves, {given.to(type)});
  results.insert(results.end(), gradients.begin(), gradients.end());
  return results;
}

/// Checks a kernel that makes its own node.
inline void check_layer(const Layer& ours, const Layer& stock, const Tensors& operands) {
  check_close(both_passes(ours, operands, at::kFloat), both_passes(stock, operands, at::kDouble));
}

/// Checks the output of a forward kernel, and the gradients that a backward kernel got from
/// `slope`.
inline void check_passes(const Tensor& output, const Tensor& slope, Tensors gradients,
                         const std::function<Tensor(const Tensors&)>& stock,
                         const Tensors& operands) {
  gradients.insert(gradients.begin(), output);
  const auto layer = [&](const Tensors& each) { return Tensors{stock(each)}; };
  check_close(gradients, both_passes(layer, operands, at::kDouble, slope));
}

}  // namespace kernel_tests

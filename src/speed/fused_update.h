#pragma once

// The update of LibTorch's SGD, Adam and AdamW on ATen's fused kernels.

#include <ATen/core/Tensor.h>

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

#pragma GCC visibility push(default)
namespace torch::optim {
class Optimizer;
class OptimizerOptions;
}  // namespace torch::optim

namespace autotrainer {

/// A step of LibTorch's SGD, Adam or AdamW on ATen's fused kernels, with the optimizer's own
/// state. The host's part and the device's are apart, so that a CUDA graph can hold the latter.
class FusedUpdate {
 public:
  static bool supports(const torch::optim::Optimizer& optimizer);
  /// Returns why this optimizer or its parameters cannot be fused, or an empty string.
  static std::string obstacle_to(const torch::optim::Optimizer& optimizer);

  /// Returns why the step that is due must be the optimizer's own, or an empty string.
  static std::string_view obstacle_to_step(const torch::optim::Optimizer& optimizer);

  /// Covers the parameters that have a gradient now, and makes the state that they lack.
  explicit FusedUpdate(torch::optim::Optimizer& optimizer);

  /// Does the host's part: counts the step, and hands the count and the learning rate to the
  /// device.
  void tick();
  /// Does the device's part, on the gradients that the parameters have when it is called.
  void launch() const;

  /// Returns whether the optimizer still has its state and, learning rates aside, its options.
  bool is_current() const;

 private:
  struct Hyperparameters {
    enum class Kind : std::uint8_t { sgd, adam, adamw };

    static Hyperparameters of(const torch::optim::OptimizerOptions& options);
    bool operator==(const Hyperparameters&) const = default;

    Kind kind = Kind::sgd;
    double weight_decay = 0;
    double beta1 = 0;  ///< For SGD, the momentum.
    double beta2 = 0;  ///< For SGD, the dampening.
    double eps = 0;
    bool variant = false;  ///< Nesterov or AMSGrad.
  };

  /// Parameters that one kernel call can update together.
  struct Bucket {
    std::size_t group;
    Hyperparameters hyper;
    std::int64_t steps;  ///< The steps so far. For SGD it only matters whether there were any.
    std::vector<at::Tensor> parameters = {};
    std::vector<at::Tensor> means = {};
    std::vector<at::Tensor> squares = {};
    std::vector<at::Tensor> max_squares = {};
    at::Tensor step = {};
    at::Tensor lr = {};
  };

  Bucket& bucket_for(std::size_t group, const Hyperparameters& hyper, std::int64_t steps,
                     const at::Tensor& parameter);
  void add_sgd(std::size_t group, const Hyperparameters& hyper, const at::Tensor& parameter);
  template <typename State>
  void add_adam(std::size_t group, const Hyperparameters& hyper, const at::Tensor& parameter);
  /// Returns the momentum or first moment that the optimizer holds now; undefined without one.
  at::Tensor mean_of(Hyperparameters::Kind kind, const at::Tensor& parameter) const;
  void launch(const Bucket& bucket) const;

  torch::optim::Optimizer* optimizer_;
  std::size_t groups_;
  std::vector<Bucket> buckets_;
};

}  // namespace autotrainer
#pragma GCC visibility pop

#pragma once

// Captures a whole training step as a CUDA graph, and replays it.

#include <functional>
#include <memory>
#include <optional>

#include "autotrainer/train/step.h"
#include "device/graph.h"
#include "speed/fused_update.h"

#pragma GCC visibility push(default)
namespace autotrainer {

/// A step that runs forward, backward and a fused update as one graph. The first steps run
/// normally, as warm-up, and so does any batch of another shape. A change that the graph would miss
/// causes a new capture. Now and then a step runs normally too, to see whether a host-side value of
/// the forward pass or the loss has changed. That ends the graph for good.
class GraphedStep {
 public:
  static constexpr int kWarmUps = 3;
  /// The gap between such checks doubles from the first of these, up to the second.
  static constexpr int kFirstCheck = 64;
  static constexpr int kLongestGap = 1024;

  using MakeGraph = std::function<std::unique_ptr<Graph>()>;

  GraphedStep(Model model, Loss loss, Optimizer optimizer, MakeGraph make_graph);

  at::Tensor operator()(const Batch& batch);

  /// Returns the tensors that receive the graph's gradients, in the order of the parameters.
  const std::vector<at::Tensor>& gradients() const { return gradients_; }
  /// Returns why the step has fallen back to plain steps for good, or an empty string.
  const std::string& obstacle() const { return obstacle_; }

 private:
  /// Returns what a graph fixes about the model: addresses, what is trained, and the modes.
  std::vector<std::uintptr_t> frozen_facts() const;
  void start_afresh(const Batch& batch);
  void give_up(const std::string& reason);
  /// Computes the gradients on `batch_`, returns the loss, and sets `latest_trace_`.
  at::Tensor traced_pass();
  at::Tensor checking_step();
  void warm_up();
  void capture(const FusedUpdate& update);

  Model model_;
  Loss loss_;
  Optimizer optimizer_;
  MakeGraph make_graph_;
  std::vector<at::Tensor> state_;
  std::vector<std::shared_ptr<torch::nn::Module>> modules_;

  std::unique_ptr<Graph> graph_;
  std::vector<std::uintptr_t> facts_;
  std::string obstacle_;
  std::int64_t steps_ = 0;
  std::int64_t last_check_ = 0;
  std::size_t frozen_trace_ = 0;
  std::size_t latest_trace_ = 0;
  std::optional<FusedUpdate> update_;
  Batch batch_;
  at::Tensor value_;
  std::vector<at::Tensor> gradients_;
};

}  // namespace autotrainer
#pragma GCC visibility pop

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
/// causes a new capture.
class GraphedStep {
 public:
  static constexpr int kWarmUps = 3;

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
  int steps_ = 0;
  std::optional<FusedUpdate> update_;
  Batch batch_;
  at::Tensor value_;
  std::vector<at::Tensor> gradients_;
};

}  // namespace autotrainer
#pragma GCC visibility pop

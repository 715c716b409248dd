#pragma once

#include <functional>
#include <memory>
#include <optional>

#include "autotrainer/train/step.h"
#include "device/graph.h"
#include "speed/fused_update.h"

namespace autotrainer {

/// Forward, backward and a fused update as one graph. The first steps run normally, as warm-up,
/// and so does any batch of another shape. A change that the graph would miss starts it afresh.
class GraphedStep {
 public:
  static constexpr int kWarmUps = 3;

  using MakeGraph = std::function<std::unique_ptr<Graph>()>;

  GraphedStep(Model model, Loss loss, Optimizer optimizer, MakeGraph make_graph);

  at::Tensor operator()(const Batch& batch);

  /// Where the graph leaves its gradients, in the order of the model's parameters.
  const std::vector<at::Tensor>& gradients() const { return gradients_; }
  /// Why it has gone over to plain steps for good; empty if it has not.
  const std::string& obstacle() const { return obstacle_; }

 private:
  /// What a graph freezes about the model: addresses, what is trained, and the modes.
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

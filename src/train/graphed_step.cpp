// Warms up, captures and replays a training step as a CUDA graph, with a fallback to plain steps.

#include "train/graphed_step.h"

#include <torch/nn/module.h>

#include "autotrainer/base/log.h"
#include "base/text.h"
#include "plan/technique.h"
#include "speed/snapshot.h"

namespace autotrainer {
namespace {

bool same_kind(const at::Tensor& a, const at::Tensor& b) {
  return a.defined() == b.defined() &&
         (!a.defined() || (a.sizes() == b.sizes() && a.dtype() == b.dtype()));
}

at::Tensor room_for(const at::Tensor& tensor, c10::Device device) {
  return tensor.defined() ? at::empty_like(tensor, tensor.options().device(device)) : tensor;
}

void copy_into(const at::Tensor& room, const at::Tensor& tensor) {
  if (tensor.defined()) {
    room.copy_(tensor.detach(), /*non_blocking=*/true);
  }
}

}  // namespace

GraphedStep::GraphedStep(Model model, Loss loss, Optimizer optimizer, MakeGraph make_graph)
    : model_(std::move(model)),
      loss_(std::move(loss)),
      optimizer_(std::move(optimizer)),
      make_graph_(std::move(make_graph)),
      state_(model_.state()),
      modules_(model_.ptr()->modules()) {}

std::vector<std::uintptr_t> GraphedStep::frozen_facts() const {
  std::vector<std::uintptr_t> facts;
  facts.reserve((2 * state_.size()) + modules_.size());
  for (const auto& tensor : state_) {
    facts.push_back(reinterpret_cast<std::uintptr_t>(tensor.const_data_ptr()));
    facts.push_back(tensor.requires_grad() ? 1 : 0);
  }
  for (const auto& module : modules_) {
    facts.push_back(module->is_training() ? 1 : 0);
  }
  return facts;
}

void GraphedStep::start_afresh(const Batch& batch) {
  graph_ = make_graph_();  // This comes first, as freeing the old graph awaits its last replay.
  gradients_.clear();
  value_.reset();
  update_.reset();
  facts_ = frozen_facts();
  steps_ = 0;
  batch_ = {.data = room_for(batch.data, model_.device()),
            .target = room_for(batch.target, model_.device())};
}

at::Tensor GraphedStep::operator()(const Batch& batch) {
  if (!graph_ || facts_ != frozen_facts() || (update_ && !update_->is_current())) {
    start_afresh(batch);
  }
  optimizer_.zero_grad();
  const bool fits = same_kind(batch.data, batch_.data) && same_kind(batch.target, batch_.target);
  if (fits && obstacle_.empty() && update_ && steps_ == kWarmUps) {
    capture(*update_);
  }
  if (!fits || !obstacle_.empty()) {
    return train_step(model_, loss_, batch, optimizer_, {.autocast = false});
  }
  copy_into(batch_.data, batch.data);
  copy_into(batch_.target, batch.target);
  if (update_ && steps_ >= kWarmUps) {
    update_->tick();
    graph_->replay();
    ++uses_of("cuda_graph");
  } else {
    warm_up();
  }
  steps_ = std::min(steps_, kWarmUps) + 1;
  return value_.clone();  // The next replay overwrites it.
}

void GraphedStep::give_up(const std::string& reason) {
  obstacle_ = reason;
  optimizer_.zero_grad();
  Log().warn("the step runs without a CUDA graph: " + reason);
}

void GraphedStep::warm_up() {
  const Snapshot host_random_numbers({});
  std::string_view update_obstacle;
  graph_->warm_up([&] {
    value_ = compute_gradients(model_, loss_, batch_, optimizer_.scaler());
    update_obstacle = FusedUpdate::obstacle_to_step(optimizer_.get());
    if (update_obstacle.empty()) {
      auto& update = update_.emplace(optimizer_.get());
      update.tick();
      update.launch();
    } else {
      optimizer_.get().step();
    }
    optimizer_.zero_grad();
  });
  if (!update_obstacle.empty()) {
    give_up(std::string(update_obstacle));
  } else if (host_random_numbers.drew_random_numbers()) {
    give_up("it draws random numbers on the host, which a graph would freeze");
  }
}

void GraphedStep::capture(const FusedUpdate& update) try {
  graph_->capture([this, &update] {
    value_ = compute_gradients(model_, loss_, batch_, optimizer_.scaler());
    gradients_.clear();
    for (const auto& parameter : model_.parameters()) {
      gradients_.push_back(parameter.grad());
    }
    update.launch();
    optimizer_.zero_grad();
  });
} catch (const c10::Error& error) {
  give_up(first_line(error.msg()));
}

}  // namespace autotrainer

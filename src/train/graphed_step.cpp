// Warms up, captures and replays a training step as a CUDA graph, with a fallback to plain steps.

#include "train/graphed_step.h"

#include <torch/nn/module.h>

#include <algorithm>

#include "autotrainer/base/log.h"
#include "base/text.h"
#include "plan/technique.h"
#include "speed/snapshot.h"
#include "train/host_trace.h"

namespace autotrainer {
namespace {

constexpr auto kHostValueChanges =
    "a host-side value in its forward pass or loss changes, which a graph would freeze";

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
  steps_ = last_check_ = 0;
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
  if (++steps_ - last_check_ >= std::clamp<std::int64_t>(last_check_, kFirstCheck, kLongestGap)) {
    return checking_step();
  }
  if (update_ && steps_ > kWarmUps) {
    update_->tick();
    graph_->replay();
    ++uses_of("cuda_graph");
  } else {
    warm_up();
  }
  return value_.clone();  // The next replay overwrites it.
}

void GraphedStep::give_up(const std::string& reason) {
  obstacle_ = reason;
  optimizer_.zero_grad();
  Log().warn("the step runs without a CUDA graph: " + reason);
}

at::Tensor GraphedStep::traced_pass() {
  at::Tensor value;
  latest_trace_ =
      host_trace_of([&] { value = compute_gradients(model_, loss_, batch_, optimizer_.scaler()); },
                    model_.device());
  return value;
}

at::Tensor GraphedStep::checking_step() {
  auto value = traced_pass();
  optimizer_.step();
  optimizer_.zero_grad();
  if (latest_trace_ != frozen_trace_) {
    give_up(c10::str("a host-side value in its forward pass or loss has changed, and up to ",
                     steps_ - std::max<std::int64_t>(last_check_, kWarmUps) - 1,
                     " steps used the old one. To avoid that, pass .allow_cudagraphs = false, or "
                     "keep the value in a buffer that is changed in place"));
  }
  last_check_ = steps_;
  return value;
}

void GraphedStep::warm_up() {
  const Snapshot host_random_numbers({});
  std::string_view update_obstacle;
  bool has_waited = false;
  graph_->warm_up([&] {
    has_waited = graph_->waits_in([&] { value_ = traced_pass(); });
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
  } else if (steps_ == kWarmUps && has_waited) {
    // Its capture would fail, which up to torch 2.11 breaks the allocator and the generator.
    give_up("it waits for the GPU, as `item` and boolean masks do, which a graph cannot");
  } else if (steps_ == kWarmUps && latest_trace_ != frozen_trace_) {  // Step 1 may fill caches.
    give_up(kHostValueChanges);
  }
  frozen_trace_ = latest_trace_;
}

void GraphedStep::capture(const FusedUpdate& update) try {
  graph_->capture([this, &update] {
    value_ = traced_pass();
    gradients_.clear();
    for (const auto& parameter : model_.parameters()) {
      gradients_.push_back(parameter.grad());
    }
    update.launch();
    optimizer_.zero_grad();
  });
  if (latest_trace_ != frozen_trace_) {
    give_up(kHostValueChanges);
  }
} catch (const c10::Error& error) {
  give_up(first_line(error.msg()));
}

}  // namespace autotrainer

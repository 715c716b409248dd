// Implements helpers of data-parallel training: detecting the end of a backward pass, averaging
// gradients without a reducer, and packing buffers for a broadcast.

#include "parallel/replica.h"

#include <ATen/ATen.h>
#include <torch/csrc/autograd/engine.h>
#include <torch/csrc/autograd/function.h>

#include <atomic>
#include <utility>

#include "parallel/accumulators.h"

namespace autotrainer {

struct BackwardWatch::State {
  std::function<void()> listener;
  /// The nodes are kept alive here, since a parameter holds its own only weakly.
  std::vector<GradientNode> nodes;
  std::atomic<int> last_pass = -1;
};

BackwardWatch::BackwardWatch(const std::vector<at::Tensor>& parameters,
                             std::function<void()> listener)
    : state_(std::make_shared<State>(std::move(listener))) {
  const auto on_gradient = [weak = std::weak_ptr(state_)] {
    const auto state = weak.lock();
    const int pass = torch::autograd::get_current_graph_task_id();
    if (state && state->last_pass.exchange(pass) != pass) {
      torch::autograd::Engine::get_default_engine().queue_callback([state] {
        if (!torch::autograd::get_current_node()) {
          state->listener();
        }
      });
    }
  };
  for (const auto& parameter : parameters) {
    if (const auto node = gradient_node(parameter)) {
      after_gradient(state_->nodes.emplace_back(node), on_gradient);
    }
  }
}

void average_gradients(const std::vector<at::Tensor>& parameters, int ranks,
                       const AllReduce& all_reduce) {
  const at::NoGradGuard no_grad;
  std::vector<int> has(parameters.size());
  std::ranges::transform(parameters, has.begin(), [](auto& p) { return p.grad().defined(); });
  const auto holders = at::tensor(has);
  all_reduce(holders);
  for (std::size_t i = 0; i < parameters.size(); ++i) {
    auto& grad = parameters[i].mutable_grad();
    if (holders.const_data_ptr<int>()[i] == 0) {
      continue;
    }
    auto sum = grad.defined() ? grad.to_dense() : at::zeros_like(parameters[i]);
    all_reduce(sum.div_(ranks));
    grad = grad.defined() && grad.is_sparse() ? sum.to_sparse(grad.sparse_dim()) : sum;
  }
}

BufferMessage::BufferMessage(const std::vector<at::Tensor>& buffers) {
  for (const auto& buffer : buffers) {
    buffers_.emplace_back(buffer, buffer._version());
  }
  // The widest types go first, so that each buffer starts at a multiple of its element's size.
  std::ranges::stable_sort(buffers_, std::greater(),
                           [](auto& each) { return each.first.itemsize(); });
  std::vector<at::Tensor> parts(buffers.size());
  std::ranges::transform(buffers_, parts.begin(), [](auto& each) {
    return each.first.variable_data().contiguous().view(-1).view(at::kByte);
  });
  bytes_ = at::cat(parts);
}

void BufferMessage::deliver() const {
  std::int64_t offset = 0;
  for (const auto& [buffer, version] : buffers_) {
    const auto size = static_cast<std::int64_t>(buffer.nbytes());
    if (std::cmp_equal(buffer._version(), version)) {
      // The copy bypasses autograd, for which batch norm has saved these buffers.
      buffer.variable_data().copy_(
          bytes_.narrow(0, offset, size).view(buffer.scalar_type()).view(buffer.sizes()));
    }
    offset += size;
  }
}

}  // namespace autotrainer

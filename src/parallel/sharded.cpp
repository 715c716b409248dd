#include "autotrainer/parallel/sharded.h"

#include <torch/csrc/autograd/engine.h>
#include <torch/csrc/autograd/function.h>
#include <torch/csrc/autograd/utils/lambda_post_hook.h>
#include <torch/nn/module.h>

#include <deque>
#include <map>

#include "autotrainer/plan/units.h"
#include "parallel/shard_unit.h"
#include "parallel/use_watch.h"

namespace autotrainer {
namespace {

namespace autograd = torch::autograd;

std::vector<ShardUnit> make_units(const NamedTensors& parameters, const Group& group,
                                  c10::Device device) {
  std::map<at::ScalarType, std::vector<at::Tensor>> by_type;
  for (const auto& [name, parameter] : parameters) {
    by_type[parameter.scalar_type()].push_back(parameter);
  }
  std::vector<ShardUnit> units;
  for (const auto& [type, tensors] : by_type) {
    std::vector<std::int64_t> sizes(tensors.size());
    std::ranges::transform(tensors, sizes.begin(), &at::Tensor::nbytes);
    auto first = tensors.begin();
    for (const auto end : gather_runs(sizes)) {
      const auto last = tensors.begin() + static_cast<std::ptrdiff_t>(end);
      units.emplace_back(std::vector(std::exchange(first, last), last), group, device);
    }
  }
  return units;
}

}  // namespace

/// Decides when units are gathered, dropped and reduced. Autograd's hooks share it.
class Sharded::Passes : public std::enable_shared_from_this<Passes> {
 public:
  explicit Passes(std::vector<ShardUnit> units)
      : units_(std::move(units)), awaited_(units_.size()) {
    for (std::size_t unit = 0; unit < units_.size(); ++unit) {
      std::ranges::copy(units_[unit].wholes(), std::back_inserter(wholes_));
      unit_of_.resize(wholes_.size(), unit);
    }
  }

  at::Tensor forward(const Pass& pass) {
    at::Tensor output;
    try {
      open();
      hook_gradients();
      output = pass();
      // A view may be of a weight, whose memory goes; and changed in place, it loses its hooks.
      output = output.is_view() || output.is_leaf() ? output.clone() : output;
    } catch (...) {
      finish();
      throw;
    }
    finish();
    if (output.requires_grad()) {
      output.register_hook(
          [self = shared_from_this()](const at::Tensor&) { self->begin_backward(); });
    }
    return output;
  }

  void close() {
    watch_.reset();
    resident_.clear();
    backward_ = kNoBackward;
    std::ranges::for_each(units_, &ShardUnit::close);
  }

 private:
  using Accumulator = decltype(autograd::impl::grad_accumulator(at::Tensor()));

  static constexpr int kNoBackward = -1;

  void open() {
    close();
    std::ranges::for_each(units_, &ShardUnit::open);
    watch_.emplace(wholes_, [this](const auto& positions) { supply(positions); });
  }

  void finish() {
    close();
    if (error_) {
      std::rethrow_exception(std::exchange(error_, nullptr));
    }
  }

  /// Keeps the units that an operator needs, and the one before, which a tie or a gradient may
  /// need.
  void supply(const std::vector<std::size_t>& positions) {
    std::vector<std::size_t> missing;
    std::size_t needed = 0;
    for (const auto position : positions) {
      const auto unit = unit_of_[position];
      const auto found = std::ranges::find(resident_, unit);
      if (found == resident_.end() || found - resident_.begin() >= static_cast<int>(needed)) {
        found == resident_.end() ? missing.push_back(unit) : void(resident_.erase(found));
        resident_.push_front(unit);
        ++needed;
      }
    }
    for (; !missing.empty() && resident_.size() > needed + 1; resident_.pop_back()) {
      units_[resident_.back()].release();
    }
    for (const auto unit : missing) {
      try {
        units_[unit].gather();
      } catch (...) {  // The dispatcher would swallow it.
        error_ = error_ ? error_ : std::current_exception();
      }
    }
  }

  /// A parameter gets another accumulator when it is unfrozen, or has been on another device.
  void hook_gradients() {
    for (std::size_t unit = 0; at::GradMode::is_enabled() && unit < units_.size(); ++unit) {
      for (const auto& parameter : units_[unit].parameters()) {
        const auto node = autograd::impl::grad_accumulator(parameter);
        if (node && std::exchange(accumulators_[parameter.unsafeGetTensorImpl()], node) != node) {
          node->add_post_hook(std::make_unique<autograd::utils::LambdaPostHook>(
              [weak = weak_from_this(), unit](const auto& outputs, const auto& /*inputs*/) {
                if (const auto self = weak.lock()) {
                  self->count_gradient(unit);
                }
                return outputs;
              }));
        }
      }
    }
  }

  void begin_backward() {
    const int task = autograd::get_current_graph_task_id();
    if (backward_ == task) {
      return;  // One loss has come from several forward passes.
    }
    open();
    backward_ = task;
    for (std::size_t unit = 0; unit < units_.size(); ++unit) {
      awaited_[unit] = std::ranges::count_if(units_[unit].parameters(), &at::Tensor::requires_grad);
    }
    // A pass that throws drops its callbacks uncalled, and must not leave the parameters open.
    const std::shared_ptr<Passes> self(this, [owner = shared_from_this(), task](Passes* passes) {
      if (passes->backward_ == task) {
        passes->close();
      }
    });
    autograd::Engine::get_default_engine().queue_callback([self] {
      if (!self->error_) {  // What is left are the units with a parameter that was not used.
        std::ranges::for_each(self->units_, &ShardUnit::reduce);
      }
      self->finish();
    });
  }

  void count_gradient(std::size_t unit) {
    if (backward_ != kNoBackward && !error_ && --awaited_[unit] == 0) {
      units_[unit].reduce();
    }
  }

  std::vector<ShardUnit> units_;
  std::vector<at::Tensor> wholes_;
  std::vector<std::size_t> unit_of_;  ///< For each of `wholes_`.
  std::unordered_map<const void*, Accumulator> accumulators_;

  std::optional<UseWatch> watch_;
  std::deque<std::size_t> resident_;     ///< The most recently used first.
  std::vector<std::ptrdiff_t> awaited_;  ///< The gradients that each unit still lacks.
  int backward_ = kNoBackward;
  std::exception_ptr error_;
};

Sharded::Sharded(std::shared_ptr<torch::nn::Module> module, Group group, c10::Device device)
    : Parallel(std::move(module), std::move(group)), device_(device) {
  const auto parameters = distinct_parameters();
  passes_ = std::make_shared<Passes>(make_units(parameters, this->group(), device));
  for (const auto& [name, parameter] : parameters) {
    sizes_[parameter.unsafeGetTensorImpl()] = parameter.sizes().vec();
    this->group().broadcast({parameter});
    reshard(parameter, parameter.mutable_grad());
  }
  reshard();
  broadcast_buffers();
}

at::Tensor Sharded::forward(const Pass& pass) { return whole_ ? pass() : passes_->forward(pass); }

void Sharded::unshard(const at::Tensor& parameter, at::Tensor& companion) const {
  const auto sizes = sizes_.find(parameter.unsafeGetTensorImpl());
  if (companion.defined() && sizes != sizes_.end()) {
    companion = joined_parts(companion, sizes->second, group());
  }
}

void Sharded::reshard(const at::Tensor& parameter, at::Tensor& companion) const {
  if (companion.defined() && sizes_.contains(parameter.unsafeGetTensorImpl())) {
    companion = own_part(companion, group(), device_);
  }
}

void Sharded::unshard() {
  if (std::exchange(whole_, true)) {
    return;
  }
  passes_->close();
  for (const auto& [name, parameter] : distinct_parameters()) {
    auto data = parameter.variable_data();
    unshard(parameter, data);
    parameter.set_data(data);
  }
  for (const auto& buffer : module().buffers()) {
    buffer.set_data(buffer.cpu());
  }
}

void Sharded::reshard() {
  if (!std::exchange(whole_, false)) {
    return;
  }
  for (const auto& [name, parameter] : distinct_parameters()) {
    parameter.set_data(own_part(parameter, group(), device_));
  }
  for (const auto& buffer : module().buffers()) {
    buffer.set_data(buffer.to(device_));
  }
}

}  // namespace autotrainer

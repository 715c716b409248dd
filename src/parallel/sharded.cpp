// Implements fully sharded training (FSDP) for LibTorch modules. It gathers parameters just before
// an operator reads them, and reduces gradients as they become ready.

#include "parallel/sharded.h"

#include <torch/csrc/autograd/engine.h>
#include <torch/nn/module.h>

#include <deque>
#include <map>
#include <set>

#include "autotrainer/system/host.h"
#include "base/text.h"
#include "parallel/accumulators.h"
#include "parallel/shard_unit.h"
#include "parallel/use_watch.h"
#include "plan/spreading.h"
#include "plan/units.h"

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

/// Decides when units are gathered, dropped and reduced. Autograd's hooks share ownership of it.
class Sharded::Passes : public std::enable_shared_from_this<Passes> {
 public:
  Passes(std::vector<ShardUnit> units, Group group)
      : units_(std::move(units)), group_(std::move(group)), awaited_(units_.size()) {
    std::vector<at::Tensor> wholes;
    for (std::size_t unit = 0; unit < units_.size(); ++unit) {
      std::ranges::copy(units_[unit].wholes(), std::back_inserter(wholes));
      unit_of_.resize(wholes.size(), unit);
    }
    watch_.emplace(wholes, [this](const auto& positions, bool writes) {
      has_seen_write_ = has_seen_write_ || writes;
      before_use(positions);
    });
  }

  at::Tensor forward(const Pass& pass) {
    at::Tensor output;
    try {
      open();
      hook_gradients();
      output = pass();
      // The output is cloned if it may alias a weight, whose memory is about to be freed. A view
      // would also lose its hooks if it were changed in place.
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
    require_same_history();  // A backward pass may never follow.
    return output;
  }

  bool has_seen_write() const { return has_seen_write_; }

  void close() {
    resident_.clear();
    open_for_.reset();
    std::ranges::for_each(units_, &ShardUnit::close);
  }

 private:
  static int current_backward() { return autograd::get_current_graph_task_id(); }

  void open() {
    close();
    std::ranges::for_each(units_, &ShardUnit::open);
    open_for_ = current_backward();
  }

  void finish() {
    close();
    if (error_) {
      std::rethrow_exception(std::exchange(error_, nullptr));
    }
  }

  /// Runs `work`, and keeps any error for the end of the pass, since the dispatcher would swallow
  /// it.
  void attempt(const std::function<void()>& work) {
    try {
      work();
    } catch (...) {
      error_ = error_ ? error_ : std::current_exception();
    }
  }

  void before_use(const std::vector<std::size_t>& positions) {
    // A backward pass can come from a tensor that `forward` has kept beside its output.
    if (!open_for_ && current_backward() >= 0) {
      attempt([&] { begin_backward(); });
    }
    std::set<std::size_t> needed;
    for (const auto position : positions) {
      needed.insert(unit_of_[position]);
    }
    auto missing = needed;
    std::erase_if(resident_, [&](auto unit) { return missing.erase(unit) > 0; });
    resident_.insert(resident_.begin(), needed.begin(), needed.end());
    // One extra unit stays gathered, as a layer's weight and bias may be in neighbouring units.
    for (; !missing.empty() && resident_.size() > needed.size() + 1; resident_.pop_back()) {
      units_[resident_.back()].release();
    }
    for (const auto unit : missing) {
      history_ = digest(c10::str(history_, 'g', unit));
      attempt([&] { units_[unit].gather(); });
    }
  }

  void hook_gradients() {
    for (std::size_t unit = 0; at::GradMode::is_enabled() && unit < units_.size(); ++unit) {
      for (const auto& parameter : units_[unit].parameters()) {
        const auto node = gradient_node(parameter);
        if (node && std::exchange(nodes_[parameter.unsafeGetTensorImpl()], node) != node) {
          after_gradient(node, [weak = weak_from_this(), unit] {
            const auto self = weak.lock();
            if (self && self->open_for_ && --self->awaited_[unit] == 0) {
              self->reduce(unit);
            }
          });
        }
      }
    }
  }

  void begin_backward() {
    const int pass = current_backward();
    if (open_for_ == pass) {
      return;  // One loss has come from several forward passes.
    }
    open();
    for (std::size_t unit = 0; unit < units_.size(); ++unit) {
      awaited_[unit] = std::ranges::count_if(units_[unit].parameters(), &at::Tensor::requires_grad);
    }
    // A pass that throws destroys its callbacks without calling them, so this deleter closes the
    // units.
    const std::shared_ptr<Passes> self(this, [owner = shared_from_this(), pass](Passes* passes) {
      if (passes->open_for_ == pass) {
        passes->close();
      }
    });
    autograd::Engine::get_default_engine().queue_callback([self] { self->end_backward(); });
  }

  void reduce(std::size_t unit) {
    history_ += c10::str('r', unit, ':');
    for (const auto& parameter : units_[unit].parameters()) {
      history_ += parameter.grad().defined() ? '1' : '0';
    }
    if (!error_) {
      units_[unit].reduce();
    }
  }

  void end_backward() {
    for (std::size_t unit = 0; unit < units_.size(); ++unit) {
      reduce(unit);  // Only units with an unused parameter still have gradients here.
    }
    finish();
    require_same_history();
  }

  /// Throws unless all ranks have gathered and reduced the same units. Collectives of equal size
  /// succeed even if the ranks put in different weights.
  void require_same_history() {
    const auto own =
        static_cast<std::int64_t>(std::hash<std::string>()(std::exchange(history_, {})));
    if (!(group_.all_gather(at::full({1}, own, at::kLong)) == own).all().item<bool>()) {
      throw std::runtime_error(kShardedBranches);
    }
  }

  std::vector<ShardUnit> units_;
  Group group_;
  std::vector<std::size_t> unit_of_;  ///< The unit of each watched tensor.
  std::unordered_map<const void*, GradientNode> nodes_;

  /// The id of the backward pass that opened the units; negative for a forward pass.
  std::optional<int> open_for_;
  std::deque<std::size_t> resident_;     ///< The gathered units, most recently used first.
  std::vector<std::ptrdiff_t> awaited_;  ///< The number of gradients that each unit still lacks.
  std::string history_;                  ///< A digest of the collectives since the last comparison.
  std::exception_ptr error_;
  bool has_seen_write_ = false;
  std::optional<UseWatch> watch_;
};

Sharded::Sharded(std::shared_ptr<torch::nn::Module> module, Group group, c10::Device device)
    : Parallel(std::move(module), std::move(group)), device_(device) {
  const auto parameters = distinct_parameters();
  passes_ = std::make_shared<Passes>(make_units(parameters, this->group(), device), this->group());
  for (const auto& [name, parameter] : parameters) {
    sizes_[parameter.unsafeGetTensorImpl()] = parameter.sizes().vec();
    this->group().broadcast({parameter});
    reshard(parameter, parameter.mutable_grad());
  }
  reshard();
  Parallel::broadcast_buffers();
  if (device.is_cpu()) {
    return_freed_memory();
  }
}

at::Tensor Sharded::forward(const Pass& pass) {
  if (whole_) {
    return pass();
  }
  if (at::GradMode::is_enabled()) {
    for (const auto& entry : module().named_parameters()) {
      if (entry->requires_grad() && !sizes_.contains(entry->unsafeGetTensorImpl())) {
        throw std::runtime_error(describe_unsharded(entry.key()));
      }
    }
    name_shared_generators();
  }
  const bool is_known = passes_->has_seen_write();
  auto output = passes_->forward(pass);
  if (!is_known && passes_->has_seen_write()) {
    log().warn(
        "forward changes a sharded weight in place, and that change is lost when the weight is "
        "released. Make it after the optimizer's step inside a GatheredState, or leave out fsdp");
  }
  return output;
}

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

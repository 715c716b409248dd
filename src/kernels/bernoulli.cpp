#include "kernels/bernoulli.h"

#include <ATen/ATen.h>
#include <ATen/CPUGeneratorImpl.h>
#include <ATen/ops/bernoulli_cpu_dispatch.h>

#include <cmath>

#include "kernels/twister.h"
#include "speed/operator_override.h"

namespace autotrainer {
namespace {

constexpr std::int64_t kFewest = 1024;  // Below it, copying the generator's state costs more.

/// In the order of memory, as torch does.
void fill(const at::Tensor& mask, double chance, const std::optional<at::Generator>& given) {
  auto* generator = at::get_generator_or_default<at::CPUGeneratorImpl>(
      given, at::detail::getDefaultCPUGenerator());
  const std::scoped_lock lock(generator->mutex_);
  auto engine = generator->engine();
  auto data = engine.data();
  Twister twister{.state = data.state_, .used = kTwisterWords + 1 - data.left_};
  draw_mask(twister, chance, {mask.data_ptr<float>(), static_cast<std::size_t>(mask.numel())});
  data.next_ = twister.used;
  data.left_ = static_cast<int>(kTwisterWords + 1 - twister.used);
  engine.set_data(data);
  generator->set_engine(engine);
}

at::Tensor& bernoulli(c10::DispatchKeySet keys, at::Tensor& mask, double chance,
                      std::optional<at::Generator> generator) {
  keys =
      keys & c10::DispatchKeySet(c10::DispatchKeySet::FULL_AFTER, c10::DispatchKey::BackendSelect);
  if (keys.highestPriorityTypeId() != c10::DispatchKey::CPU || mask.numel() < kFewest ||
      !mask.is_floating_point() || !mask.is_non_overlapping_and_dense() || std::isnan(chance) ||
      chance < 0 || chance > 1) {
    return at::_ops::bernoulli__float::redispatch(keys, mask, chance, std::move(generator));
  }
  const auto floats = mask.scalar_type() == at::kFloat
                          ? mask
                          : at::empty_like(mask, mask.options().dtype(at::kFloat));
  fill(floats, chance, generator);
  return mask.copy_(floats);
}

/// Some builds draw with MKL instead, and a later release may change its generator.
bool draws_as_torch_does() {
  const c10::impl::ForceDispatchKeyGuard plain(c10::default_included_set,
                                               c10::default_excluded_set);
  const auto options = at::TensorOptions(at::kCPU).dtype(at::kFloat);
  auto theirs = at::empty({kFewest}, options);
  const auto ours = at::empty({kFewest}, options);
  const auto first = at::detail::createCPUGenerator(1);
  const auto second = at::detail::createCPUGenerator(1);
  at::cpu::bernoulli_(theirs, 0.5, first);
  fill(ours, 0.5, second);
  return ours.equal(theirs) && first.get_state().equal(second.get_state());
}

/// Just above the back ends, where nothing of torch's is displaced.
Kernels& mask_kernels() {
  static auto* instance = new Kernels(c10::DispatchKey::BackendSelect, [](torch::Library& library) {
    if (fast_dropout_obstacle().empty()) {
      library.impl("bernoulli_.float", TORCH_FN(bernoulli));
    }
  });
  return *instance;
}

}  // namespace

void enable_fast_dropout(bool on) { mask_kernels().enable(on); }

bool fast_dropout_enabled() { return mask_kernels().enabled(); }

std::string fast_dropout_obstacle() {
  static const bool agrees = draws_as_torch_does();
  return agrees ? "" : "this build of torch draws its masks in another way";
}

}  // namespace autotrainer

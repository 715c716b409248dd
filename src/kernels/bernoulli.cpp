// Lends the state of torch's CPU generator to our vectorized Mersenne twister.

#include "kernels/bernoulli.h"

#include <ATen/ATen.h>
#include <ATen/CPUGeneratorImpl.h>
#include <ATen/ops/bernoulli_cpu_dispatch.h>

#include <cmath>

#include "kernels/twister.h"

namespace autotrainer {
namespace {

constexpr std::int64_t kFewest = 1024;  // Below it, copying the generator's state costs more.

/// Fills an fp32 mask in the order of its memory, as torch does.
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

}  // namespace

bool bernoulli_in_blocks(const at::Tensor& mask, double chance,
                         const std::optional<at::Generator>& generator) {
  if (mask.numel() < kFewest || !mask.is_floating_point() || !mask.is_non_overlapping_and_dense() ||
      std::isnan(chance) || chance < 0 || chance > 1) {
    return false;
  }
  const auto floats = mask.scalar_type() == at::kFloat
                          ? mask
                          : at::empty_like(mask, mask.options().dtype(at::kFloat));
  fill(floats, chance, generator);
  mask.copy_(floats);
  return true;
}

bool bernoulli_matches_torch() {
  static const bool matches = draws_as_torch_does();
  return matches;
}

}  // namespace autotrainer

// Lends the state of torch's CPU generator to our vectorized Mersenne twister.

#include "kernels/bernoulli.h"

#include <ATen/ATen.h>
#include <ATen/CPUGeneratorImpl.h>
#include <ATen/EmptyTensor.h>
#include <ATen/ops/bernoulli_cpu_dispatch.h>

#include <algorithm>
#include <array>
#include <cmath>

#include "kernels/vector/twister.h"

namespace autotrainer {
namespace {

/// Draws a dense mask in the order of its memory, as torch does.
void draw_dense(Twister& twister, double chance, const at::Tensor& mask) {
  const auto draw = [&](const at::Tensor& bytes) {
    draw_mask(
        twister, chance,
        {static_cast<std::uint8_t*>(bytes.data_ptr()), static_cast<std::size_t>(bytes.numel())});
  };
  if (mask.element_size() == 1) {
    draw(mask);
    return;
  }
  constexpr std::int64_t kPart = 1 << 18;  // Other types need copies, which should stay small.
  for (const auto& part : mask.as_strided({mask.numel()}, {1}).split(kPart)) {
    const auto bytes = at::empty_like(part, at::kByte);
    draw(bytes);
    part.copy_(bytes);
  }
}

void fill(const at::Tensor& mask, double chance, const std::optional<at::Generator>& given) {
  auto* generator = at::get_generator_or_default<at::CPUGeneratorImpl>(
      given, at::detail::getDefaultCPUGenerator());
  const std::scoped_lock lock(generator->mutex_);
  auto engine = generator->engine();
  auto data = engine.data();
  Twister twister{.state = data.state_, .used = kTwisterWords + 1 - data.left_};
  draw_dense(twister, chance, mask);
  data.next_ = twister.used;
  data.left_ = static_cast<int>(kTwisterWords + 1 - twister.used);
  engine.set_data(data);
  generator->set_engine(engine);
}

/// Returns whether torch's own kernel draws masks of this type.
bool is_mask_type(at::ScalarType type) {
  constexpr std::array kTypes = {at::kFloat, at::kBool, at::kBFloat16, at::kHalf, at::kDouble,
                                 at::kByte,  at::kChar, at::kShort,    at::kInt,  at::kLong};
  return std::ranges::find(kTypes, type) != kTypes.end();
}

bool draws_as_torch_does() {
  constexpr std::int64_t kDraws = 1024;
  const c10::impl::ForceDispatchKeyGuard plain(c10::default_included_set,
                                               c10::default_excluded_set);
  const auto options = at::TensorOptions(at::kCPU).dtype(at::kFloat);
  auto theirs = at::empty({kDraws}, options);
  const auto ours = at::empty({kDraws}, options);
  const auto first = at::detail::createCPUGenerator(1);
  const auto second = at::detail::createCPUGenerator(1);
  at::cpu::bernoulli_(theirs, 0.5, first);
  fill(ours, 0.5, second);
  return ours.equal(theirs) && first.get_state().equal(second.get_state());
}

}  // namespace

Attempt<at::Tensor&> bernoulli_in_blocks(
    at::Tensor& mask, double chance,
    std::optional<at::Generator> generator) {  // NOLINT(performance-unnecessary-value-param)
  if (mask.numel() == 0 || !is_mask_type(mask.scalar_type()) || std::isnan(chance) || chance < 0 ||
      chance > 1) {
    return Declined{};
  }
  if (!bernoulli_matches_torch()) {
    return Declined{kOtherMasks};
  }
  if (!mask.is_non_overlapping_and_dense()) {
    return Declined{"a mask has gaps between its elements"};
  }
  fill(mask, chance, generator);
  return std::ref(mask);
}

at::Tensor draw_kept(at::IntArrayRef sizes, double chance) {
  at::Tensor kept = at::detail::empty_cpu(sizes, at::kByte);
  fill(kept, chance, std::nullopt);
  return kept;
}

bool bernoulli_matches_torch() {
  static const bool matches = draws_as_torch_does();
  return matches;
}

}  // namespace autotrainer

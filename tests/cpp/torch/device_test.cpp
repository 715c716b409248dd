// The memory pool, our kernels, autocast and the scaler, each against what torch does.

#include <c10/core/CPUAllocator.h>
#include <hwy/targets.h>

#include <atomic>
#include <random>
#include <thread>

#include "device/memory_pool.h"
#include "fixtures.h"
#include "kernels/bernoulli.h"
#include "kernels/vector/twister.h"
#include "speed/kernel_registry.h"

using namespace autotrainer;

namespace {

KernelSet kernels_with(const char* key, bool on = true) {
  Settings settings;
  settings.set(key, on);
  return kernels_for(settings, /*is_trial=*/false);
}

}  // namespace

TEST_CASE_METHOD(Sandbox, "the pool reuses blocks, stays bounded and gives them back") {
  constexpr std::int64_t kFloats = 1 << 20;
  const auto from_before = torch::ones(kFloats);
  enable_memory_pool(true);
  const void* first = torch::empty(kFloats).data_ptr();
  CHECK(memory_pool_idle_bytes() == 4 * kFloats);
  const auto survivor = torch::ones(kFloats - 9);
  CHECK(survivor.data_ptr() == first);
  for (std::int64_t size = kFloats / 16; size < kFloats; size += kFloats / 50) {
    CHECK(torch::ones(size).sum().item<float>() == size);
    CHECK(memory_pool_idle_bytes() <= 12 * kFloats);
  }
  CHECK_THROWS_WITH(torch::empty(std::int64_t{1} << 58), has("allocate"));
  enable_memory_pool(false);
  CHECK(memory_pool_idle_bytes() == 0);
  CHECK(survivor.sum().item<float>() == kFloats - 9);
  CHECK(from_before.sum().item<float>() == kFloats);
}

TEST_CASE_METHOD(Sandbox, "the pool spares a large block for small ones, but not for ever") {
  constexpr std::size_t kSmall = 1 << 20;
  enable_memory_pool(true);
  auto* pool = c10::GetCPUAllocator();
  const auto cycle = [&] {
    pool->allocate(9 * kSmall);
    pool->allocate(8 * kSmall);
  };
  pool->allocate(16 * kSmall);
  cycle();
  CHECK(memory_pool_idle_bytes() == 24 * kSmall);
  for (int round = 0; round < 8; ++round) {
    cycle();
  }
  CHECK(memory_pool_idle_bytes() == 17 * kSmall);
}

TEST_CASE_METHOD(Sandbox, "the pool gives up the oldest of 20,000 idle blocks for a large one") {
  constexpr std::size_t kBlock = 128 << 10;
  constexpr std::size_t kBlocks = 20'000;
  enable_memory_pool(true);
  auto* pool = c10::GetCPUAllocator();
  std::vector<c10::DataPtr> blocks(kBlocks);  // No page of them is ever touched.
  std::ranges::generate(blocks, [&] { return pool->allocate(kBlock); });
  const void* newest = blocks.back().get();
  std::ranges::for_each(blocks, &c10::DataPtr::clear);
  REQUIRE(memory_pool_idle_bytes() == kBlocks * kBlock);
  const auto large = pool->allocate(16'384 * kBlock);
  CHECK(memory_pool_idle_bytes() == ((kBlocks / 4 * 5) - 16'384) * kBlock);
  CHECK(pool->allocate(kBlock).get() == newest);
}

TEST_CASE_METHOD(Sandbox, "small convolutions equal torch's for random shapes, and in layout") {
  const auto pick = [](int least, int most) {
    return torch::randint(least, most + 1, {}).item<std::int64_t>();
  };
  const auto laid = [&](const torch::Tensor& tensor) {
    const auto format =
        pick(0, 1) == 0 ? at::MemoryFormat::Contiguous : at::MemoryFormat::ChannelsLast;
    return tensor.contiguous(format).requires_grad_();
  };
  for (int round = 0; round < 400; ++round) {
    const auto groups = round % 10 == 0 ? 2 : 1;
    const auto channels = pick(1, 5);
    const auto input = laid(torch::randn({pick(1, 3), groups * channels, pick(1, 6), pick(1, 6)}));
    const auto weight = laid(torch::randn({groups * pick(1, 4), channels, pick(1, 4), pick(1, 4)}));
    const auto bias = torch::randn(weight.size(0)).requires_grad_();
    const std::array stride{pick(1, 3), pick(1, 3)};
    const std::array padding{pick(0, 3), pick(0, 3)};
    const std::array dilation{pick(1, 2), pick(1, 2)};
    const auto run = [&](bool ours) -> std::vector<torch::Tensor> {
      const KernelScope scope(kernels_with("small_conv", ours));
      try {
        const auto output = torch::conv2d(input, weight, bias, stride, padding, dilation, groups);
        auto results = torch::autograd::grad({output.sin().sum()}, {input, weight, bias});
        results.push_back(output);
        return results;
      } catch (const c10::Error&) {
        return {};
      }
    };
    const auto expected = run(false);
    const auto actual = run(true);
    CAPTURE(round);
    REQUIRE(actual.size() == expected.size());
    for (std::size_t i = 0; i < expected.size(); ++i) {
      CHECK(torch::allclose(actual[i], expected[i], 1e-4, 1e-4));
    }
    CHECK((expected.empty() || actual.back().is_contiguous() == expected.back().is_contiguous()));
  }
}

TEST_CASE_METHOD(Sandbox, "NaN in a tap that sees only padding counts as it does in torch") {
  auto weight = torch::full({1, 1, 3, 3}, NAN);
  weight[0][0][1][1] = 2;
  for (const std::int64_t images : {1, 16}) {  // torch picks another algorithm for each.
    const auto convolve = [&] {
      return torch::conv2d(torch::ones({images, 1, 1, 1}), weight, {}, 1, 1);
    };
    const auto expected = convolve();
    const KernelScope scope(kernels_with("small_conv"));
    CHECK(torch::allclose(convolve(), expected, 0, 0, /*equal_nan=*/true));
  }
}

TEST_CASE_METHOD(Sandbox, "kernels serve both passes of a prepared model, and no other") {
  torch::nn::Conv2d ours(4, 4, 1);
  torch::nn::Conv2d other(4, 4, 1);
  const auto model = Model(ours).with(Settings{.small_conv = true});
  const auto& uses = uses_of("small_conv");
  const auto before = uses.load();
  const auto loss = other(model(other(torch::randn({2, 4, 3, 3})))).sum();
  CHECK(uses - before == 1);
  loss.backward();
  CHECK(uses - before == 2);
}

TEST_CASE_METHOD(Sandbox, "kernels and the pool can be switched while another thread runs them") {
  const auto input = torch::randn({32, 64, 4, 4});
  const auto weight = torch::randn({64, 64, 1, 1});
  const auto expected = torch::conv2d(input, weight);
  const auto before = uses_of("small_conv").load();
  std::atomic<int> rounds = 0;
  std::atomic<int> wrong = 0;
  std::thread worker([&] {
    for (; rounds < 200; ++rounds) {
      const KernelScope scope(kernels_with("small_conv", rounds % 3 > 0));
      wrong += torch::allclose(torch::conv2d(input, weight), expected, 1e-4, 1e-4) ? 0 : 1;
    }
  });
  for (bool on = true; rounds < 200; on = rounds % 2 == 0) {
    const KernelScope scope(kernels_with("small_conv", on));
    enable_memory_pool(on);
    std::this_thread::yield();
  }
  worker.join();
  CHECK(wrong == 0);
  CHECK(uses_of("small_conv") > before);
}

TEST_CASE_METHOD(Sandbox, "autocast nests, and sees weights that changed since") {
  const auto weight = torch::ones({2, 2}, torch::requires_grad());
  const auto square = [&] {
    const AutocastGuard autocast(Precision::bf16, torch::kCPU);
    const AutocastGuard changes_nothing(Precision::fp32, torch::kCPU);
    return weight.mm(weight);
  };
  CHECK(square().scalar_type() == torch::kBFloat16);
  CHECK(weight.mm(weight).scalar_type() == torch::kFloat);
  weight.data().mul_(2);
  CHECK(square()[0][0].item<float>() == 8);
}

TEST_CASE_METHOD(Sandbox, "the scaler skips an overflow, backs off and grows again") {
  const auto weight = torch::ones(1, torch::requires_grad());
  torch::optim::SGD optimizer({weight}, 0.25);
  GradScaler scaler({.enabled = true, .init_scale = 8, .growth_interval = 2});
  const auto step = [&](double slope) {
    optimizer.zero_grad();
    scaler.scale((weight * slope).sum()).backward();
    scaler.step(optimizer);
    scaler.update();
    return std::pair(weight.item<double>(), scaler.get_scale());
  };
  CHECK(step(HUGE_VAL) == std::pair(1.0, 4.0));
  CHECK(step(1) == std::pair(0.75, 4.0));
  CHECK(step(1) == std::pair(0.5, 8.0));
  CHECK_THROWS_WITH(scaler.update(), has("scaler.step"));
  CHECK_FALSE(GradScaler().is_enabled());
}

TEST_CASE_METHOD(Sandbox, "doctor knows the LibTorch that is loaded") {
  CHECK_THAT(to_text(doctor()), has("[ ok ] torch " TORCH_VERSION) && has("[ ok ] autotrainer"));
}

TEST_CASE_METHOD(Sandbox,
                 "fast dropout draws torch's masks, and leaves its generator where it would") {
  const auto draw = [](bool fast) {
    const KernelScope scope(kernels_with("fast_dropout", fast));
    torch::manual_seed(1);
    std::vector<at::Tensor> drawn;
    for (const std::int64_t size : {1024, 5, 1248, 1249, 100'003}) {
      for (const double chance : {0.9, 0.5, 1e-3, 0.0, 1.0}) {
        drawn.push_back(torch::empty({size}).bernoulli_(chance));
        drawn.push_back(torch::rand({1}));  // One word, so that a pair straddles the state's end.
      }
      drawn.push_back(torch::empty({size, 3}).t().bernoulli_(0.3).flatten());
      drawn.push_back(torch::empty({size, 3}).select(1, 0).bernoulli_(0.3));
      drawn.push_back(torch::empty({size}, torch::kBFloat16).bernoulli_(0.3));
    }
    return torch::cat(drawn);
  };
  const auto uses_before = uses_of("fast_dropout").load();
  CHECK(draw(true).equal(draw(false)));
  // Each of the five sizes has seven dense masks.
  CHECK(uses_of("fast_dropout") - uses_before == (bernoulli_matches_torch() ? 5 * 7 : 0));
  const KernelScope scope(kernels_with("fast_dropout"));
  CHECK_THROWS_WITH(torch::empty({4096}).bernoulli_(2), has("[0, 1]"));
  CHECK(torch::empty({4096}, torch::kMeta).bernoulli_(0.5).is_meta());
}

TEST_CASE("every instruction set draws the masks of the standard Mersenne twister") {
  constexpr double kChance = 0.3;
  std::array<std::uint32_t, kTwisterWords> seeded{1};
  for (std::uint32_t i = 1; i < seeded.size(); ++i) {
    seeded[i] = (1812433253U * (seeded[i - 1] ^ (seeded[i - 1] >> 30U))) + i;
  }
  std::mt19937 standard(seeded[0]);
  std::vector<std::uint8_t> expected(5001);
  for (auto& value : expected) {
    const std::uint64_t high = standard() & 0x1fffffU;
    value = static_cast<double>((high << 32U) | standard()) * 0x1p-53 < kChance ? 1 : 0;
  }
  for (const auto target : hwy::SupportedAndGeneratedTargets()) {
    auto state = seeded;
    Twister twister{.state = state, .used = kTwisterWords};
    std::vector<std::uint8_t> mask(expected.size());
    hwy::SetSupportedTargetsForTest(target);
    draw_mask(twister, kChance, mask);
    hwy::SetSupportedTargetsForTest(0);
    CAPTURE(hwy::TargetName(target));
    CHECK((mask == expected));
  }
}

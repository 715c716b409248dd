#include "speed/backend.h"

#include <ATen/Context.h>
#include <ATen/Parallel.h>
#include <torch/version.h>

#include "device/memory_pool.h"
#include "kernels/bernoulli.h"
#include "kernels/small_conv.h"

namespace autotrainer {
namespace {

#if TORCH_VERSION_MAJOR == 2 && TORCH_VERSION_MINOR == 9
constexpr auto kCuda = "cuda";
constexpr auto kMatmul = "matmul";
constexpr auto kUnset = "none";
constexpr auto kTf32 = "tf32";
#else
constexpr auto kCuda = at::Float32Backend::CUDA;
constexpr auto kMatmul = at::Float32Op::MATMUL;
constexpr auto kUnset = at::Float32Precision::NONE;
constexpr auto kTf32 = at::Float32Precision::TF32;
#endif

// The new getter, since the old one throws once a program has used the new setter.
auto matmul_precision() { return at::globalContext().float32Precision(kCuda, kMatmul); }

// The old setter, since the new one makes the old getters throw, and Lightning calls those.
void set_tf32(bool on) {
  at::globalContext().setAllowTF32CuBLAS(on);
  if (!on) {  // That left an explicit "ieee", where nothing was set before we came.
    at::globalContext().setFloat32Precision(kCuda, kMatmul, kUnset);
  }
}

}  // namespace

Settings current_backend() {
  return {.threads = at::get_num_threads(),
          .tf32 = matmul_precision() == kTf32,
          .cudnn_benchmark = at::globalContext().benchmarkCuDNN(),
          .memory_pool = memory_pool_enabled(),
          .small_conv = small_conv_enabled(),
          .fast_dropout = fast_dropout_enabled()};
}

void apply_backend(const Settings& settings) {
  const auto now = current_backend();
  if (settings.threads != now.threads) {
    at::set_num_threads(settings.threads);
  }
  if (settings.tf32 != now.tf32) {
    set_tf32(settings.tf32);
  }
  at::globalContext().setBenchmarkCuDNN(settings.cudnn_benchmark);
  enable_memory_pool(settings.memory_pool);
  enable_small_conv(settings.small_conv);
  enable_fast_dropout(settings.fast_dropout);
}

bool matmul_precision_is_set() { return matmul_precision() != kUnset; }

}  // namespace autotrainer

// Reads and sets TF32 for CUDA matrix products so that both of torch's interfaces keep working,
// and reads the like flags of the CPU.

#include "device/tf32.h"

#include <ATen/Context.h>
#include <torch/version.h>

#include <algorithm>
#include <array>

#include "autotrainer/system/machine.h"

namespace autotrainer {
namespace {

#if TORCH_VERSION_MAJOR == 2 && TORCH_VERSION_MINOR == 9
constexpr auto kCuda = "cuda";
constexpr auto kMatmul = "matmul";
constexpr auto kUnset = "none";
constexpr auto kTf32 = "tf32";
constexpr auto kBf16 = "bf16";
constexpr auto kOneDnn = "mkldnn";
constexpr auto kConv = "conv";
#else
constexpr auto kCuda = at::Float32Backend::CUDA;
constexpr auto kMatmul = at::Float32Op::MATMUL;
constexpr auto kUnset = at::Float32Precision::NONE;
constexpr auto kTf32 = at::Float32Precision::TF32;
constexpr auto kBf16 = at::Float32Precision::BF16;
constexpr auto kOneDnn = at::Float32Backend::MKLDNN;
constexpr auto kConv = at::Float32Op::CONV;
#endif

// This uses the new getter, since the old one throws once a program has used the new setter.
auto matmul_precision() { return at::globalContext().float32Precision(kCuda, kMatmul); }

/// Only CPUs with matrix units compute in TF32, and all of those have bf16 instructions.
bool cpu_may_have_tf32() {
  static const bool may = detect().cpu.bf16;
  return may;
}

}  // namespace

bool tf32_enabled() { return matmul_precision() == kTf32; }

// This uses the old setter, since the new one makes the old getters throw, and Lightning calls
// those.
void enable_tf32(bool on) {
  at::globalContext().setAllowTF32CuBLAS(on);
  if (!on) {  // That left an explicit "ieee", where nothing was set before we came.
    at::globalContext().setFloat32Precision(kCuda, kMatmul, kUnset);
  }
}

bool matmul_precision_is_set() { return matmul_precision() != kUnset; }

bool cpu_may_shorten_fp32() {
  return std::ranges::any_of(std::array{kMatmul, kConv}, [](auto operation) {
    const auto precision = at::globalContext().float32Precision(kOneDnn, operation);
    return precision == kBf16 || (precision == kTf32 && cpu_may_have_tf32());
  });
}

}  // namespace autotrainer

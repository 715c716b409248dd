// Reads the traits that planning needs from a model's parameters and from torch's flags.

#include "speed/inspect.h"

#include <ATen/Context.h>

#include "autotrainer/base/environment.h"
#include "device/tf32.h"
#include "speed/process_settings.h"

namespace autotrainer {

Traits inspect(const NamedTensors& parameters, c10::Device device) {
  const auto& context = at::globalContext();
  Traits traits{.current = current_backend(),
                .gpu = device.is_cuda() ? std::optional<int>(device.index()) : std::nullopt,
                .tf32_set_by_user = matmul_precision_is_set(),
                .threads_set_by_user = !Environment::current().text("OMP_NUM_THREADS").empty(),
                .deterministic = context.deterministicCuDNN() || context.deterministicAlgorithms()};
  for (const auto& [name, parameter] : parameters) {
    const bool image = is_conv_weight(name, parameter, 2);
    traits.image_weights |= image;
    traits.convolutions |=
        image || is_conv_weight(name, parameter, 1) || is_conv_weight(name, parameter, 3);
    if (parameter.scalar_type() == at::kBFloat16) {
      traits.weights = Precision::bf16;
    } else if (parameter.scalar_type() == at::kHalf && traits.weights == Precision::fp32) {
      traits.weights = Precision::fp16;
    }
  }
  traits.current.channels_last = is_channels_last(parameters);
  return traits;
}

}  // namespace autotrainer

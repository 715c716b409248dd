// The technique "cudnn_benchmark": cuDNN times its algorithms for each shape of convolution.

#include <ATen/Context.h>

#include "speed/process_settings.h"

namespace autotrainer::cudnn_benchmark_technique {
namespace {

/// Offers nothing. torch keeps the first algorithm that it finds for a convolution, so no trial
/// could show a gain, and `wants_cudnn_benchmark` decides by rule instead.
Candidates offer(const SearchContext& /*context*/) { return {}; }

bool is_on() { return at::globalContext().benchmarkCuDNN(); }

void enable(bool on) {
  at::globalContext().setBenchmarkCuDNN(on);
  uses_of("cudnn_benchmark") += on ? 1 : 0;
}

// NOLINTNEXTLINE(bugprone-throwing-static-initialization)
[[maybe_unused]] const auto& registered = register_switch(
    {
        .key = "cudnn_benchmark",
        .summary =
            "Lets cuDNN time its algorithms for each convolution. It is a rule, and not measured.",
        .serves = Serves::operators,
        .exactness = Exactness::rounding,
        .order = 75,
        .offer = offer,
    },
    is_on, enable);

}  // namespace
}  // namespace autotrainer::cudnn_benchmark_technique

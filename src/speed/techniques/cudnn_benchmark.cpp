// The technique "cudnn_benchmark": cuDNN times its algorithms for each shape of convolution. That
// takes as long as many steps, so it ends when new shapes keep coming.

#include <ATen/Context.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <torch/library.h>

#include <map>
#include <mutex>
#include <set>

#include "speed/kernel_registry.h"
#include "speed/process_settings.h"

namespace autotrainer::cudnn_benchmark_technique {
namespace {

/// This many input shapes for one shape of weight leave room for short last batches, validation,
/// and layers that serve several resolutions.
constexpr std::size_t kMostShapes = 8;

/// Counts the shapes that convolutions meet while the flag is on because of us.
class ShapeWatch {
 public:
  void start(bool on) { is_watching_ = on; }

  void look_at(const at::Tensor& input, const at::Tensor& weight) {
    if (is_watching_ && is_one_too_many(input, weight)) {
      // Little is lost, as torch keeps the algorithms that it has found.
      is_watching_ = false;
      at::globalContext().setBenchmarkCuDNN(false);
      name_declined_call("cudnn_benchmark",
                         "the shapes keep changing, and timing each costs more than it gains");
    }
  }

 private:
  using Shape = std::vector<std::int64_t>;

  bool is_one_too_many(const at::Tensor& input, const at::Tensor& weight) {
    const std::scoped_lock lock(mutex_);
    auto& met = shapes_[weight.sizes().vec()];
    return met.insert(input.sizes().vec()).second && met.size() > kMostShapes;
  }

  std::atomic<bool> is_watching_ = false;
  std::mutex mutex_;
  std::map<Shape, std::set<Shape>> shapes_;
};

ShapeWatch& shape_watch() {
  static auto* watch = new ShapeWatch;  // A thread may convolve while the process exits.
  return *watch;
}

void watched_convolution(const c10::OperatorHandle& convolution, c10::DispatchKeySet keys,
                         torch::jit::Stack* stack) {
  const auto arguments = torch::jit::last(*stack, convolution.schema().arguments().size());
  shape_watch().look_at(arguments[0].toTensor(), arguments[1].toTensor());
  const c10::DispatchKeySet below(c10::DispatchKeySet::FULL_AFTER, c10::DispatchKey::BackendSelect);
  convolution.redispatchBoxed(keys & below, stack);
}

/// The flag holds for the whole process, so the watch sits in the dispatcher and sees every model.
torch::Library* intercept_convolutions() {
  auto* library = new torch::Library(torch::Library::IMPL, "aten", c10::DispatchKey::BackendSelect,
                                     __FILE__, __LINE__);
  for (const auto* name : {"cudnn_convolution", "cudnn_convolution_transpose"}) {
    library->impl(name, torch::CppFunction::makeFromBoxedFunction<&watched_convolution>());
  }
  return library;
}

/// Offers nothing. torch keeps the first algorithm that it finds for a convolution, so no trial
/// could show a gain, and `wants_cudnn_benchmark` decides by rule instead.
Candidates offer(const SearchContext& /*context*/) { return {}; }

bool is_on() { return at::globalContext().benchmarkCuDNN(); }

void enable(bool on) {
  [[maybe_unused]] static const auto* library = intercept_convolutions();
  shape_watch().start(on);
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
        .guard = "No shape of weight has met more than 8 shapes of input.",
        .order = 75,
        .offer = offer,
    },
    is_on, enable);

}  // namespace
}  // namespace autotrainer::cudnn_benchmark_technique

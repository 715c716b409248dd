#include "autotrainer/plan/settings.h"

#include <array>

#include "base/errors.h"

namespace autotrainer {
namespace {

constexpr std::array<std::string_view, 3> kPrecisions = {"fp32", "bf16", "fp16"};
constexpr std::array<std::string_view, 5> kCompileModes = {
    "off", "default", "reduce-overhead", "max-autotune", "max-autotune-no-cudagraphs"};

}  // namespace

std::string_view name_of(Precision precision) {
  return kPrecisions.at(static_cast<std::size_t>(precision));
}

std::string_view name_of(CompileMode mode) {
  return kCompileModes.at(static_cast<std::size_t>(mode));
}

Precision parse_precision(std::string_view name) {
  return static_cast<Precision>(choose("precision", name, kPrecisions));
}

CompileMode parse_compile_mode(std::string_view name) {
  return static_cast<CompileMode>(choose("compile_mode", name, kCompileModes));
}

bool Settings::uses_cuda_graphs() const {
  return cuda_graph || compile == CompileMode::reduce_overhead ||
         compile == CompileMode::max_autotune;
}

std::vector<std::string> differences(const Settings& settings, const Settings& baseline) {
  std::vector<std::string> names;
  const auto name_if_changed = [&](auto value, auto before, const std::string& name) {
    if (value != before) {
      names.push_back(name);
    }
  };
  const auto flag = [&](bool value, bool before, const std::string& name) {
    name_if_changed(value, before, value ? name : "no " + name);
  };
  const auto& loader = settings.loader;
  flag(loader.native, baseline.loader.native, "native loader");
  name_if_changed(loader.workers, baseline.loader.workers,
                  "workers=" + std::to_string(loader.workers));
  if (loader.workers > 0) {
    name_if_changed(loader.prefetch, baseline.loader.prefetch,
                    "prefetch=" + std::to_string(loader.prefetch));
    flag(loader.persistent, baseline.loader.persistent, "persistent workers");
  }
  flag(loader.pin_memory, baseline.loader.pin_memory, "pin_memory");
  flag(settings.fused_optimizer, baseline.fused_optimizer, "fused optimizer");
  flag(settings.memory_pool, baseline.memory_pool, "memory pool");
  flag(settings.small_conv, baseline.small_conv, "small conv");
  flag(settings.fast_dropout, baseline.fast_dropout, "fast dropout");
  flag(settings.cudnn_benchmark, baseline.cudnn_benchmark, "cudnn.benchmark");
  flag(settings.tf32, baseline.tf32, "TF32");
  name_if_changed(settings.precision, baseline.precision, std::string(name_of(settings.precision)));
  flag(settings.channels_last, baseline.channels_last, "channels_last");
  name_if_changed(settings.threads, baseline.threads,
                  "threads=" + std::to_string(settings.threads));
  flag(settings.cuda_graph, baseline.cuda_graph, "CUDA graph");
  name_if_changed(settings.compile, baseline.compile,
                  "compile=" + std::string(name_of(settings.compile)));
  return names;
}

}  // namespace autotrainer

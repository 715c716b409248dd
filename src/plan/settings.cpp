// Maps the keys of techniques to the members of Settings, and names them for reports.

#include "autotrainer/plan/settings.h"

#include <algorithm>
#include <array>
#include <utility>

#include "base/errors.h"

namespace autotrainer {
namespace {

constexpr std::array<std::string_view, 3> kPrecisions = {"fp32", "bf16", "fp16"};
constexpr std::array<std::string_view, 5> kCompileModes = {
    "off", "default", "reduce-overhead", "max-autotune", "max-autotune-no-cudagraphs"};

/// Returns the member that stands for a key, or null. Later techniques get no member.
template <typename AnySettings>
auto* member_for(AnySettings& settings, std::string_view key) {
  const std::array members = {std::pair("tf32", &settings.tf32),
                              std::pair("cudnn_benchmark", &settings.cudnn_benchmark),
                              std::pair("memory_pool", &settings.memory_pool),
                              std::pair("small_conv", &settings.small_conv),
                              std::pair("fast_dropout", &settings.fast_dropout),
                              std::pair("channels_last", &settings.channels_last),
                              std::pair("fused_optimizer", &settings.fused_optimizer),
                              std::pair("cuda_graph", &settings.cuda_graph),
                              std::pair("native_loader", &settings.loader.native),
                              std::pair("pin_memory", &settings.loader.pin_memory)};
  const auto found = std::ranges::find_if(members, [&](auto& each) { return each.first == key; });
  return found == members.end() ? nullptr : found->second;
}

bool is_precision(std::string_view key) { return std::ranges::count(kPrecisions, key) > 0; }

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

bool Settings::has(std::string_view key) const {
  if (const auto* member = member_for(*this, key)) {
    return *member;
  }
  return key == name_of(precision) || (key == "compile" && compile != CompileMode::off) ||
         (key == "workers" && loader.workers > 0) || others.contains(key);
}

void Settings::set(std::string_view key, bool on) {
  if (on == has(key)) {
    return;
  }
  if (auto* member = member_for(*this, key)) {
    *member = on;
  } else if (is_precision(key)) {
    precision = on ? parse_precision(key) : Precision::fp32;
  } else if (on) {
    others.emplace(key);
  } else {
    others.erase(others.find(key));
  }
}

void Settings::copy(std::string_view key, const Settings& other) {
  if (key == "threads") {
    threads = other.threads;
  } else if (key == "compile") {
    compile = other.compile;
  } else if (key == "workers") {
    loader.workers = other.loader.workers;
    loader.prefetch = other.loader.prefetch;
    loader.persistent = other.loader.persistent;
  } else {
    set(key, other.has(key));
  }
}

std::string label_of(std::string_view key) {
  // These follow PyTorch's and NVIDIA's own spelling.
  for (const auto& [spelled, label] : {std::pair("tf32", "TF32"),
                                       {"cudnn_benchmark", "cudnn.benchmark"},
                                       {"cuda_graph", "CUDA graph"},
                                       {"channels_last", "channels_last"},
                                       {"pin_memory", "pin_memory"}}) {
    if (key == spelled) {
      return label;
    }
  }
  std::string label(key);
  std::ranges::replace(label, '_', ' ');
  return label;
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
  const auto flag = [&](std::string_view key) {
    const bool on = settings.has(key);
    name_if_changed(on, baseline.has(key), (on ? "" : "no ") + label_of(key));
  };
  auto other_keys = settings.others;
  other_keys.insert(baseline.others.begin(), baseline.others.end());
  const auto& loader = settings.loader;
  flag("native_loader");
  name_if_changed(loader.workers, baseline.loader.workers,
                  "workers=" + std::to_string(loader.workers));
  if (loader.workers > 0) {
    name_if_changed(loader.prefetch, baseline.loader.prefetch,
                    "prefetch=" + std::to_string(loader.prefetch));
    name_if_changed(loader.persistent, baseline.loader.persistent,
                    loader.persistent ? "persistent workers" : "no persistent workers");
  }
  flag("pin_memory");
  flag("fused_optimizer");
  flag("memory_pool");
  flag("small_conv");
  flag("fast_dropout");
  std::ranges::for_each(other_keys, flag);
  flag("cudnn_benchmark");
  flag("tf32");
  name_if_changed(settings.precision, baseline.precision, std::string(name_of(settings.precision)));
  flag("channels_last");
  name_if_changed(settings.threads, baseline.threads,
                  "threads=" + std::to_string(settings.threads));
  flag("cuda_graph");
  name_if_changed(settings.compile, baseline.compile,
                  "compile=" + std::string(name_of(settings.compile)));
  return names;
}

}  // namespace autotrainer

#pragma once

// The settings that change how fast a training step runs, and their names.

#include <cstdint>
#include <map>
#include <set>
#include <string>
#include <string_view>
#include <vector>

#pragma GCC visibility push(default)
namespace autotrainer {

/// The type that autocast computes in; fp32 means no autocast.
enum class Precision : std::uint8_t { fp32, bf16, fp16 };

enum class CompileMode : std::uint8_t {
  off,
  standard,
  reduce_overhead,
  max_autotune,
  max_autotune_no_cudagraphs
};

std::string_view name_of(Precision precision);
std::string_view name_of(CompileMode mode);  ///< As torch.compile spells it.
Precision parse_precision(std::string_view name);
CompileMode parse_compile_mode(std::string_view name);

struct LoaderSettings {
  bool native = false;
  int workers = 0;
  int prefetch = 0;  ///< Batches for each worker; 0 without workers.
  bool persistent = false;
  bool pin_memory = false;
  // Only `tune_loader` varies the last two members.
  bool non_blocking = false;    ///< The loader copies each batch to the device, without waiting.
  std::int64_t batch_size = 0;  ///< 0 for the user's.

  bool operator==(const LoaderSettings&) const = default;
};

/// Whether our kernels were measured to be faster than torch's, for each kind of operator call.
using CallChoices = std::map<std::string, bool, std::less<>>;

/// Which speed techniques are on. None of them changes the recipe. `has` and `set` reach every
/// technique by its key; those of release 0.1.0 are also members.
struct Settings {
  // These four hold for the whole process.
  int threads = 1;
  bool tf32 = false;
  bool cudnn_benchmark = false;
  bool memory_pool = false;  ///< Keep freed host tensors instead of faulting them in again.

  bool small_conv = false;    ///< Skip the padding of tiny feature maps.
  bool fast_dropout = false;  ///< Draw torch's own masks with vector instructions.
  Precision precision = Precision::fp32;
  CompileMode compile = CompileMode::off;
  bool channels_last = false;
  bool fused_optimizer = false;
  bool cuda_graph = false;  ///< The whole step as one graph; C++ only.
  LoaderSettings loader = {};
  std::set<std::string, std::less<>> others = {};  ///< The keys that have no member of their own.
  CallChoices call_choices = {};

  bool operator==(const Settings&) const = default;

  bool has(std::string_view key) const;
  /// Switches a technique on or off. Threads, workers and compile take a value instead.
  void set(std::string_view key, bool on = true);
  /// Makes one technique, with or without a value, as it is in `other`.
  void copy(std::string_view key, const Settings& other);

  bool uses_cuda_graphs() const;
};

/// Returns the name that reports give a technique, such as "fused optimizer".
std::string label_of(std::string_view key);

/// Returns a short name for each way in which `settings` differs from `baseline`.
std::vector<std::string> differences(const Settings& settings, const Settings& baseline);

}  // namespace autotrainer
#pragma GCC visibility pop

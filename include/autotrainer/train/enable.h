#pragma once

// `enable`, which tunes a program's training while it runs.

#include <cstdint>
#include <filesystem>
#include <memory>
#include <optional>

#include "autotrainer/search/store.h"

#pragma GCC visibility push(default)
namespace autotrainer {

class LiveTuning;

struct EnableOptions {
  /// Lower precision: where it is measured to pay, never, or tried whatever the run's length.
  std::optional<bool> amp = {};
  /// If this file exists, its choices apply and nothing is measured. Else they are written there.
  std::filesystem::path plan = {};
  std::optional<std::int64_t> expected_steps = {};  ///< The run's length, if it is known.
  Cache cache = Cache::use;
  bool verbose = true;
};

/// Keeps tuning on while it lives.
class Tuning {
 public:
  explicit Tuning(std::shared_ptr<LiveTuning> tuning) : tuning_(std::move(tuning)) {}
  Tuning(Tuning&&) = default;
  Tuning(const Tuning&) = delete;
  Tuning& operator=(const Tuning&) = delete;
  ~Tuning() { disable(); }

  /// Restores stock behaviour, and logs the summary.
  void disable() const noexcept;
  /// Returns the report so far.
  Report report() const;

 private:
  std::shared_ptr<LiveTuning> tuning_;
};

/// Tunes the training in this process on its own steps. Kernels, the memory pool and the number of
/// threads serve any loop. LibTorch has no hooks for the rest, so a model's layout and precision
/// and an optimizer's update are tuned only on the handles that `prepare` returns meanwhile. A
/// second call ends the first.
[[nodiscard]] Tuning enable(const EnableOptions& options = {});

}  // namespace autotrainer
#pragma GCC visibility pop

#pragma once

// Declares the rules that diagnose a training run from its losses and gradient norms, without
// torch.

#include <cstdint>
#include <deque>
#include <functional>
#include <optional>
#include <span>
#include <string>
#include <utility>
#include <vector>

#include "autotrainer/base/finding.h"

#pragma GCC visibility push(default)
namespace autotrainer {

struct HealthOptions {
  int warmup = 20;
  int window = 50;
  double divergence_factor = 3;
  double spike_factor = 20;
  int plateau_patience = 200;
  int overflow_patience = 3;
  double vanish_threshold = 1e-7;
  /// Whether a gradient scaler that is not passed in may be in use. Its overflows are routine.
  bool may_be_scaled = false;
};

struct LayerGradientNorm {
  std::string layer;
  double norm;
};

/// The measurements of one training step.
struct StepStatistics {
  double loss = 0;
  /// The gradient norms, from the input layer on; empty if they were not measured.
  std::vector<LayerGradientNorm> gradients = {};
  /// The scale of an enabled gradient scaler. The gradients may still be multiplied by it.
  std::optional<double> scale = {};
  bool skipped = false;  ///< Whether the scaler is known to have skipped this update.
};

/// Finds what is wrong with a run. Each finding starts with "triage:", is reported once, and names
/// its remedy.
class Health {
 public:
  explicit Health(const HealthOptions& options = {});

  void add(const StepStatistics& statistics);
  /// Lets findings name a learning rate to try. `rate` is called only when there is a finding.
  void read_rate_from(std::function<double()> rate) { rate_ = std::move(rate); }

  const std::vector<Finding>& findings() const { return findings_; }
  /// Returns a summary of the findings, or no value before the first step.
  std::optional<std::string> summary() const;

 private:
  bool has(const char* code) const;
  void flag(const char* code, const std::string& message, const std::string& remedy);
  std::string lower_rate() const;
  bool is_warm() const { return steps_ > options_.warmup; }
  double reference_loss() const;

  void check_loss(double loss);
  void check_trend();
  void check_scale(const StepStatistics& statistics, bool overflowed);
  void check_norm(std::span<const LayerGradientNorm> layers, double norm);
  void check_vanishing(const StepStatistics& statistics, double norm);

  HealthOptions options_;
  std::function<double()> rate_;
  std::vector<Finding> findings_;
  std::int64_t steps_ = 0;

  std::deque<double> losses_;
  std::optional<double> first_loss_;
  double best_level_ = 0;  ///< The lowest median loss of a few steps in a row.
  double best_mean_ = 0;   ///< The lowest mean loss of a window, as of `improved_at_`.
  std::int64_t improved_at_ = 0;

  std::deque<double> norms_;
  double largest_early_norm_ = 0;
  int vanishing_checks_ = 0;

  std::optional<double> scale_;
  int overflows_ = 0;
  bool last_overflowed_ = false;
  bool scale_has_held_ = false;
};

}  // namespace autotrainer
#pragma GCC visibility pop

#pragma once

#include <deque>
#include <functional>

#include "autotrainer/base/log.h"
#include "autotrainer/device/scaler.h"
#include "autotrainer/device/stopwatch.h"
#include "autotrainer/monitor/health.h"
#include "autotrainer/monitor/summary.h"
#include "autotrainer/train/model.h"

namespace autotrainer {

/// Watches a run's health, and logs each finding. Call `step` while the gradients are there. It
/// looks at them as often as a 400th of the time allows, and reads a GPU's numbers in bulk.
class TrainingMonitor {
 public:
  /// Gradients, by their parameters' names.
  using Gradients = std::function<NamedTensors()>;

  explicit TrainingMonitor(const HealthOptions& options = {}, Log log = Log());

  void step(const at::Tensor& loss, const Model& model, const GradScaler* scaler = nullptr);
  /// `scale` is undefined without a scaler.
  void step(const at::Tensor& loss, const Gradients& gradients = {}, const at::Tensor& scale = {});

  /// Before `step`, for one whose gradients overflowed and are gone by then.
  void note_skipped_update() { skipped_ = true; }

  std::vector<std::string> diagnostics();
  std::optional<std::string> summary();
  /// Logs and returns the summary; nothing before the first step.
  std::optional<std::string> report();

 private:
  struct Reading {
    at::Tensor loss;
    at::Tensor scale;
    bool skipped;
    std::vector<std::string> layers = {};  ///< One for each of `norms`.
    at::Tensor norms = {};
  };

  bool is_worth_a_look(const at::Tensor& loss);
  void settle();

  Health health_;
  Log log_;
  bool is_quiet_;  ///< Of missing gradients, as under a summary, which was not asked to check them.
  std::int64_t empty_looks_ = 0;  ///< -1 once it has seen any.
  std::int64_t free_looks_;
  double looking_seconds_ = 0;
  double began_at_;
  double last_loss_ = 0;
  bool skipped_ = false;
  std::vector<Reading> unread_;
  std::size_t told_ = 0;
};

/// Keeps what a closing summary says. Fill in `facts` as far as they are known.
class SummaryTracker {
 public:
  explicit SummaryTracker(Summary known = {}, const Log& log = Log());

  /// `loss` may be undefined.
  void step(const at::Tensor& loss = {}, std::int64_t batch_count = 1,
            const TrainingMonitor::Gradients& gradients = {});
  void log_epoch(double train_loss, std::optional<double> val_loss = {},
                 std::optional<double> val_acc = {}) {
    facts.log_epoch(train_loss, val_loss, val_acc);
  }
  /// Logs and returns the text.
  std::string report(const std::string& checkpoint = {});

  Summary facts;

 private:
  Log log_;
  TrainingMonitor health_;
  double began_at_;
};

}  // namespace autotrainer

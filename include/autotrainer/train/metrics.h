#pragma once

// Declares the evaluation metrics, and the meter that accumulates one over batches and ranks.

#include <ATen/core/Tensor.h>

#include <array>
#include <cstdint>
#include <map>
#include <string_view>
#include <vector>

#include "autotrainer/base/peers.h"

#pragma GCC visibility push(default)
namespace autotrainer {

enum class Metric : std::uint8_t { loss, accuracy, f1, auc, r2 };

Metric parse_metric(std::string_view name);

/// Scores predictions batch by batch, with the value that scikit-learn gives for all at once. Only
/// AUC keeps data for each sample.
/// - Outputs with one more dimension than the targets score classes. A target of -100 is left out.
/// - Outputs of the targets' size are binary, or with several columns multi-label. They are read as
/// probabilities if all lie in [0, 1], and as logits otherwise.
/// - F1, AUC and R² are plain means over the classes or columns.
class Meter {
 public:
  explicit Meter(Metric metric) : metric_(metric) {}

  Metric metric() const { return metric_; }

  void add(const at::Tensor& output, const at::Tensor& target);
  /// Adds the mean loss of a batch of `samples`, for Metric::loss.
  void add_loss(const at::Tensor& loss, std::int64_t samples);

  /// Returns the metric over everything that was added on any rank. Throws if nothing was.
  double value(const Peers& peers = {}) const;

 private:
  /// The kind of statistic that a row of sums holds. The row's second key is a class or a column.
  enum class Table : std::uint8_t { mean, by_logit, by_probability, outside_unit_range, moments };
  using Sums = std::array<double, 4>;

  struct Row {
    Table table;
    std::int64_t key;
    Sums sums;
  };

  struct Score {
    std::int64_t column;
    double value;
    bool positive;
  };

  void merge(const Row& row);
  void add_classes(const at::Tensor& scores, const at::Tensor& labels);
  void add_labels(const at::Tensor& scores, const at::Tensor& labels);
  void count_classes(Table table, const at::Tensor& predicted, const at::Tensor& labels);
  void count_labels(Table table, const at::Tensor& predicted, const at::Tensor& labels);
  void add_scores(const at::Tensor& scores, const at::Tensor& positive);
  void add_moments(const at::Tensor& output, const at::Tensor& target);

  double own_value() const;
  double area_under_curve() const;

  Metric metric_;
  std::map<Table, std::map<std::int64_t, Sums>> tables_;
  std::vector<Score> scores_;
};

}  // namespace autotrainer
#pragma GCC visibility pop

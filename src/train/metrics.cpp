// Accumulates loss, accuracy, F1, AUC and R² batch by batch, and merges them over the ranks.

#include "autotrainer/train/metrics.h"

#include <ATen/ATen.h>

#include <algorithm>
#include <cmath>
#include <cstring>
#include <span>

#include "autotrainer/train/loss.h"
#include "base/errors.h"
#include "recipe/metric_names.h"

namespace autotrainer {
namespace {

constexpr std::int64_t kIgnored = -100;
/// The key of the row that counts {correct, all} samples. A class's row is {hits, predicted,
/// actual}.
constexpr std::int64_t kSamples = -1;

template <typename T>
std::vector<T> gather_all(const Peers& peers, const std::vector<T>& own) {
  std::string bytes;
  for (const auto& message :
       peers.all_gather({reinterpret_cast<const char*>(own.data()), own.size() * sizeof(T)})) {
    bytes += message;
  }
  std::vector<T> all(bytes.size() / sizeof(T));
  std::ranges::copy(bytes, reinterpret_cast<char*>(all.data()));
  return all;
}

/// Returns the mean of `score` over the rows of classes or columns.
double mean_over(const auto& table, const auto& score) {
  double total = 0;
  const auto first = table.lower_bound(0);
  for (auto row = first; row != table.end(); ++row) {
    total += score(row->second);
  }
  return total / static_cast<double>(std::distance(first, table.end()));
}

double f1_of(const std::array<double, 4>& sums) {
  const auto [hits, predicted, actual, unused] = sums;
  return hits > 0 ? 2 * hits / (predicted + actual) : 0;
}

double r2_of(const std::array<double, 4>& sums) {
  const auto [count, mean, spread, error] = sums;
  return spread == 0 ? static_cast<double>(error == 0) : 1 - (error / spread);
}

}  // namespace

Metric parse_metric(std::string_view name) {
  return static_cast<Metric>(choose("metric", name, kMetricNames));
}

void Meter::merge(const Row& row) {
  auto& sums = tables_[row.table][row.key];
  if (row.table == Table::moments) {
    // Means and centred sums are merged, since raw sums of squares cancel for targets far from
    // zero.
    const double count = sums[0] + row.sums[0];
    const double gap = row.sums[1] - sums[1];
    sums = {count, sums[1] + (gap * (row.sums[0] / count)),
            sums[2] + row.sums[2] + (gap * gap * sums[0] * row.sums[0] / count),
            sums[3] + row.sums[3]};
  } else {
    std::ranges::transform(sums, row.sums, sums.begin(), std::plus());
  }
}

void Meter::add_loss(const at::Tensor& loss, std::int64_t samples) {
  const auto weight = static_cast<double>(samples);
  merge({.table = Table::mean,
         .key = kSamples,
         .sums = {loss.mean().item<double>() * weight, weight}});
}

void Meter::add(const at::Tensor& output, const at::Tensor& target) {
  require(target.defined(), "This metric needs targets, and the batch has none.");
  if (target.numel() == 0) {
    return;
  }
  const auto rows = target.dim() > 0 ? target.size(0) : 1;
  if (metric_ == Metric::loss) {
    add_loss(default_loss(output, target), rows);
  } else if (output.numel() == target.numel()) {
    const auto values = output.detach().reshape({rows, -1}).cpu().to(at::kDouble);
    const auto truth = target.reshape({rows, -1}).cpu().to(at::kDouble);
    metric_ == Metric::r2 ? add_moments(values, truth) : add_labels(values, truth);
  } else {
    const auto scores = metric_ == Metric::r2 ? at::Tensor() : class_scores(output, target);
    require(scores.defined(),
            c10::str("Outputs of shape ", output.sizes(), " cannot be scored against ",
                     target.scalar_type(), " targets of shape ", target.sizes(),
                     ". Choose another metric, or pass a function."));
    const auto labels = target.reshape(-1).to(scores.device(), at::kLong);
    add_classes(scores.detach().index({labels != kIgnored}),
                labels.index({labels != kIgnored}).cpu());
  }
}

void Meter::add_classes(const at::Tensor& scores, const at::Tensor& labels) {
  require(((labels >= 0) & (labels < scores.size(1))).all().item<bool>(),
          c10::str("A target is none of the ", scores.size(1),
                   " classes that the model scores. Number them from 0."));
  if (metric_ == Metric::auc) {
    add_scores(scores.cpu().to(at::kDouble).softmax(1),
               labels.unsqueeze(1) == at::arange(scores.size(1)));
  } else {
    count_classes(Table::by_logit, scores.argmax(1).cpu(), labels);
    merge({.table = Table::outside_unit_range});
  }
}

void Meter::add_labels(const at::Tensor& scores, const at::Tensor& labels) {
  require(((labels == 0) | (labels == 1)).all().item<bool>(),
          "With one output for each target, this metric needs targets of 0 and 1. For regression, "
          "use r2.");
  if (metric_ == Metric::auc) {
    add_scores(scores, labels == 1);
    return;
  }
  if (((scores < 0) | (scores > 1)).any().item<bool>()) {
    merge({.table = Table::outside_unit_range});
  }
  for (const auto& [table, threshold] :
       {std::pair(Table::by_logit, 0.0), {Table::by_probability, 0.5}}) {
    const auto predicted = (scores > threshold).to(at::kLong);
    labels.size(1) == 1 ? count_classes(table, predicted.view(-1), labels.view(-1).to(at::kLong))
                        : count_labels(table, predicted, labels);
  }
}

void Meter::count_classes(Table table, const at::Tensor& predicted, const at::Tensor& labels) {
  const auto guesses = predicted.accessor<std::int64_t, 1>();
  const auto truths = labels.accessor<std::int64_t, 1>();
  for (std::int64_t i = 0; i < truths.size(0); ++i) {
    const double hit = guesses[i] == truths[i] ? 1 : 0;
    merge({.table = table, .key = kSamples, .sums = {hit, 1}});
    merge({.table = table, .key = guesses[i], .sums = {hit, 1, 0}});
    merge({.table = table, .key = truths[i], .sums = {0, 0, 1}});
  }
}

void Meter::count_labels(Table table, const at::Tensor& predicted, const at::Tensor& labels) {
  const auto right = (predicted == labels).all(1).sum().item<double>();
  merge({.table = table, .key = kSamples, .sums = {right, static_cast<double>(labels.size(0))}});
  const auto counts =
      at::stack({(predicted * labels).sum(0), predicted.sum(0).to(at::kDouble), labels.sum(0)}, 1);
  const auto rows = counts.accessor<double, 2>();
  for (std::int64_t i = 0; i < rows.size(0); ++i) {
    merge({.table = table, .key = i, .sums = {rows[i][0], rows[i][1], rows[i][2]}});
  }
}

void Meter::add_scores(const at::Tensor& scores, const at::Tensor& positive) {
  const auto values = scores.accessor<double, 2>();
  const auto marks = positive.accessor<bool, 2>();
  for (std::int64_t row = 0; row < values.size(0); ++row) {
    for (std::int64_t i = 0; i < values.size(1); ++i) {
      scores_.push_back({.column = i, .value = values[row][i], .positive = marks[row][i]});
    }
  }
}

void Meter::add_moments(const at::Tensor& output, const at::Tensor& target) {
  const auto mean = target.mean(0);
  const auto sums =
      at::stack({mean, (target - mean).square().sum(0), (target - output).square().sum(0)}, 1);
  const auto rows = sums.accessor<double, 2>();
  const auto count = static_cast<double>(target.size(0));
  for (std::int64_t i = 0; i < rows.size(0); ++i) {
    merge({.table = Table::moments, .key = i, .sums = {count, rows[i][0], rows[i][1], rows[i][2]}});
  }
}

/// Returns the chance that a positive outscores a negative, with ties counted as halves.
double Meter::area_under_curve() const {
  if (std::ranges::any_of(scores_, [](auto& score) { return std::isnan(score.value); })) {
    return std::nan("");
  }
  auto sorted = scores_;
  std::ranges::sort(sorted, {}, [](auto& score) { return std::pair(score.column, score.value); });
  std::map<std::int64_t, std::array<double, 3>> columns;
  for (auto first = sorted.begin(); first != sorted.end();) {
    const auto end = std::find_if(first, sorted.end(), [&](auto& score) {
      return score.column != first->column || score.value != first->value;
    });
    const auto ups = static_cast<double>(std::ranges::count(first, end, true, &Score::positive));
    const auto downs = static_cast<double>(end - first) - ups;
    auto& [wins, positives, negatives] = columns[first->column];
    wins += ups * (negatives + (downs / 2));
    positives += ups;
    negatives += downs;
    first = end;
  }
  std::erase_if(columns, [](auto& column) { return column.second[1] * column.second[2] == 0; });
  require(!columns.empty(), "AUC needs targets of two classes, and all are of one.");
  return mean_over(columns, [](auto& sums) { return sums[0] / (sums[1] * sums[2]); });
}

double Meter::own_value() const {
  require(!tables_.empty() || !scores_.empty(),
          "There is nothing to score: the loader gave no samples.");
  if (metric_ == Metric::auc) {
    return area_under_curve();
  }
  if (metric_ == Metric::r2) {
    return mean_over(tables_.at(Table::moments), r2_of);
  }
  const auto reading =
      tables_.contains(Table::outside_unit_range) ? Table::by_logit : Table::by_probability;
  const auto found = tables_.find(metric_ == Metric::loss ? Table::mean : reading);
  require(found != tables_.end(), "There is nothing to score: every target is -100.");
  const auto& samples = found->second.at(kSamples);
  return metric_ == Metric::f1 ? mean_over(found->second, f1_of) : samples[0] / samples[1];
}

double Meter::value(const Peers& peers) const {
  std::vector<Row> rows;
  for (const auto& [table, entries] : tables_) {
    for (const auto& [key, sums] : entries) {
      rows.push_back({.table = table, .key = key, .sums = sums});
    }
  }
  Meter all(metric_);
  for (const auto& row : gather_all(peers, rows)) {
    all.merge(row);
  }
  if (metric_ == Metric::auc) {
    all.scores_ = gather_all(peers, scores_);
  }
  return all.own_value();
}

}  // namespace autotrainer

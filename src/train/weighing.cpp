// Decides how much each batch and rank counts in a step.

#include "train/weighing.h"

#include <ATen/ATen.h>
#include <ATen/core/grad_mode.h>

#include <algorithm>
#include <cmath>
#include <utility>

namespace autotrainer {
namespace {

std::string note_on(const std::vector<LossTerm>& terms, bool is_sum) {
  if (is_sum) {
    return "the loss is a sum, so a step adds up its batches and ranks";
  }
  // Label smoothing divides a sum too, beside a term that shows the real count.
  const bool trusts_divisor = std::ranges::any_of(terms, &LossTerm::is_quotient) &&
                              std::ranges::all_of(terms, [](const LossTerm& term) {
                                return term.is_quotient || term.kind != LossTerm::Kind::counted;
                              });
  return trusts_divisor ? "the loss divides a sum by a number, so each batch and rank counts by "
                          "that number. If it is a constant, multiply by its inverse instead"
                        : "";
}

bool is_near(double a, double b) { return std::abs(a - b) <= 1e-6 * std::abs(b); }

/// Returns whether the loss is the mean of one term for each sample, as a loop over them makes it.
bool has_a_term_for_each(const std::vector<LossTerm>& terms, double samples) {
  return static_cast<double>(terms.size()) == samples &&
         std::ranges::all_of(terms, &LossTerm::is_of_one_row);
}

}  // namespace

Weighing::Factors Weighing::add(double weight, double progress, const MeanOverRanks& mean) {
  if (!std::isfinite(weight) || weight < 0) {
    throw std::invalid_argument(c10::str(
        "weight is ", weight, ". Give the number of targets that the loss is the mean of."));
  }
  total_ += weight;
  const double total = mean ? mean(total_) : total_;
  Factors factors;
  // Each new divisor costs a pass over the gradients, which batches of equal weight never need.
  constexpr double kRounding = 1e-12;
  const bool is_off = total > divisor_ * (1 + kRounding) ||
                      (progress >= 1 && total > 0 && total < divisor_ * (1 - kRounding));
  if (is_off) {
    const double before = std::exchange(divisor_, total / std::min(progress, 1.0));
    factors.earlier = before > 0 ? before / divisor_ : 1;
  }
  factors.loss = weight > 0 ? weight / divisor_ : 0;
  return factors;
}

Weighing::Factors Weighing::join(const Contribution& part, double progress,
                                 const MeanOverRanks& mean, int ranks) {
  auto factors = add(part.weight, progress, mean);
  factors.loss = part.is_sum ? ranks : factors.loss;
  return factors;
}

void check_weighing(bool has_weight, bool earlier_had_weight) {
  if (has_weight != earlier_had_weight) {
    throw std::invalid_argument(
        "Only some batches of this step have a weight. Give one to each of them, or to none.");
  }
}

Contribution TargetCounter::count(const at::Tensor& loss, double samples) {
  using Kind = LossTerm::Kind;
  const auto terms = terms_of(loss);
  if (has_a_term_for_each(terms, samples)) {
    return {.weight = samples};
  }
  const auto has = [&](Kind kind) { return std::ranges::count(terms, kind, &LossTerm::kind) > 0; };
  const bool has_mean = has(Kind::counted) || has(Kind::mean);
  if (!has_mean && (has(Kind::unknown) || !has(Kind::sum))) {
    return {.weight = samples,
            .is_known = false,
            .doubt =
                "the loss is no plain mean or sum, so each batch and rank counts by its samples, "
                "and a step may differ from that of one large batch"};
  }
  if (!has_mean && !has(Kind::penalty)) {
    return count_sum(terms, samples);
  }
  // Counted targets come first, as their number varies where the size of a tensor may not.
  const auto leading = has(Kind::counted) ? Kind::counted : Kind::mean;
  Contribution found{.is_sum = !has_mean};
  std::vector<double> counts;
  for (const auto& term : terms) {
    found.weight = std::max(found.weight, term.kind == leading ? term.count : 0);
    counts.push_back(term.count);
  }
  found.note = note_on(terms, found.is_sum);
  const bool is_mixed = has(Kind::unknown) || has(has_mean ? Kind::sum : Kind::penalty);
  if (!keeps_proportions(std::move(counts)) || is_mixed) {
    found.doubt =
        "the loss has terms that count different things, and a batch has only one weight, so a "
        "step may differ from that of one large batch";
  }
  return found;
}

/// A sum that is multiplied by the inverse of a count is really a mean. The first loss decides, so
/// that all batches are treated alike.
Contribution TargetCounter::count_sum(const std::vector<LossTerm>& terms, double samples) {
  const double factor = terms.front().factor.value_or(1);
  const bool is_by_samples = terms.front().factor.has_value() && is_near(factor * samples, 1);
  if (!first_sum_) {
    first_sum_ = {.factor = factor, .is_by_samples = is_by_samples};
  }
  Contribution found{.is_sum = true, .note = note_on(terms, true)};
  if (first_sum_->is_by_samples) {
    found = {.weight = samples,
             .note =
                 "the loss multiplies a sum by 1 / samples, so each batch and rank counts by "
                 "its samples"};
  }
  if (first_sum_->is_by_samples ? !is_near(factor * samples, 1) : factor != first_sum_->factor) {
    found.doubt =
        "the loss multiplies a sum by a number that may be the inverse of a count, so a step may "
        "differ from that of one large batch. If it is, divide by the count instead";
  }
  return found;
}

/// Returns whether the terms' counts are in the same proportions as in the last loss. Then one
/// weight suits them all.
bool TargetCounter::keeps_proportions(std::vector<double> counts) {
  const double most = std::ranges::max(counts);
  if (most == 0) {
    return true;
  }
  std::ranges::transform(counts, counts.begin(), [&](double count) { return count / most; });
  const auto before = std::exchange(proportions_, counts);
  return before.size() != counts.size() ||
         std::ranges::equal(before, counts,
                            [](double a, double b) { return std::abs(a - b) <= 1e-4 * a; });
}

void scale_gradients(const std::vector<at::Tensor>& parameters, double factor) {
  const at::NoGradGuard no_grad;
  for (const auto& parameter : parameters) {
    if (factor != 1 && parameter.grad().defined()) {
      parameter.grad().mul_(factor);
    }
  }
}

}  // namespace autotrainer

// Detects non-finite values, divergence, plateaus, fp16 overflows, gradient spikes and vanishing
// gradients in a training run.

#include "autotrainer/monitor/health.h"

#include <algorithm>
#include <cmath>
#include <numeric>
#include <ranges>
#include <utility>

#include "autotrainer/base/statistics.h"
#include "base/errors.h"
#include "base/format.h"

namespace autotrainer {
namespace {

constexpr std::ptrdiff_t kFewSteps = 5;

void push(std::deque<double>& values, double value, int window) {
  values.push_back(value);
  if (std::ssize(values) > window) {
    values.pop_front();
  }
}

double median_of_last(const std::deque<double>& values, std::ptrdiff_t count) {
  return median({values.end() - std::min(count, std::ssize(values)), values.end()});
}

/// Returns the last faulty layer, or null. Gradients flow from the output, so the fault began
/// there.
const LayerGradientNorm* last_with(std::span<const LayerGradientNorm> layers,
                                   const auto& is_faulty) {
  const auto found = std::find_if(layers.rbegin(), layers.rend(), is_faulty);
  return found == layers.rend() ? nullptr : &*found;
}

}  // namespace

Health::Health(const HealthOptions& options) : options_(options) {
  const auto from = [](const char* name, double value, double least) {
    require(value >= least, fmt::format("{} is {}. Give {} or more.", name, value, least));
  };
  const auto above = [](const char* name, double value, double bound) {
    require(value > bound, fmt::format("{} is {}. Give more than {}.", name, value, bound));
  };
  from("warmup", options.warmup, 0);
  from("window", options.window, 1);
  from("plateau_patience", options.plateau_patience, 1);
  from("overflow_patience", options.overflow_patience, 1);
  from("vanish_threshold", options.vanish_threshold, 0);
  above("divergence_factor", options.divergence_factor, 1);
  above("spike_factor", options.spike_factor, 1);
}

bool Health::has(const char* code) const {
  return std::ranges::any_of(findings_, [&](auto& finding) { return finding.code == code; });
}

void Health::flag(const char* code, const std::string& message, const std::string& remedy) {
  if (!has(code)) {
    findings_.push_back({.code = code,
                         .severity = Severity::warning,
                         .message = fmt::format("triage: {} (step {})", message, steps_),
                         .remedy = remedy});
  }
}

/// Returns the words that follow "lower" in a remedy.
std::string Health::lower_rate() const {
  const double rate = rate_ ? rate_() : 0;
  return rate > 0 ? fmt::format("the learning rate from {:.3g} to {:.3g}", rate, rate / 10)
                  : "the learning rate to a tenth";
}

/// Returns the scale against which a change of the loss is measured. It is not the loss itself,
/// since a ratio to a loss near zero is only noise.
double Health::reference_loss() const {
  return std::max(std::abs(best_level_), std::abs(first_loss_.value_or(0)) / 4);
}

void Health::check_loss(double loss) {
  if (!std::isfinite(loss)) {
    if (const auto* code = std::isnan(loss) ? "loss_nan" : "loss_inf"; !has(code)) {
      flag(code, std::isnan(loss) ? "the loss is NaN" : "the loss is Inf",
           "Look for NaN or Inf in the batch, and for a log or a division of zero; else lower " +
               lower_rate());
    }
    return;
  }
  if (!first_loss_) {
    first_loss_ = best_level_ = best_mean_ = loss;
  }
  push(losses_, loss, options_.window);
  check_trend();
}

void Health::check_trend() {
  constexpr double kLeastGain = 0.01;
  constexpr double kLearnt = 0.1;
  const double level = median_of_last(losses_, kFewSteps);
  const double mean =
      std::reduce(losses_.begin(), losses_.end()) / static_cast<double>(losses_.size());
  const double too_high = best_level_ + ((options_.divergence_factor - 1) * reference_loss());
  // Both tests must hold: a few hard batches can lift the last steps, and one spike the window's
  // mean.
  const auto count = static_cast<double>(losses_.size());
  const auto without_spike = [&] {
    return count > 1 ? ((mean * count) - std::ranges::max(losses_)) / (count - 1) : mean;
  };
  if (is_warm() && level > too_high && without_spike() > too_high && reference_loss() > 0 &&
      !has("diverging")) {
    flag("diverging",
         fmt::format("the loss is diverging, from {:.3g} to {:.3g}", best_level_, level),
         "Lower " + lower_rate() + ", warm it up, or clip the gradients");
  }
  if (std::ssize(losses_) >= std::min(4 * kFewSteps, std::ptrdiff_t{options_.window})) {
    best_level_ = std::min(best_level_, median_of_last(losses_, 4 * kFewSteps));
  }
  if (!is_warm() || mean < best_mean_ - (kLeastGain * reference_loss())) {
    best_mean_ = mean;
    improved_at_ = steps_;
  }
  // A run that has converged does not improve either, and that is no fault.
  const double first = first_loss_.value_or(0);
  const bool has_learnt = std::min(mean, best_mean_) < first - (kLearnt * std::abs(first));
  if (steps_ - improved_at_ >= options_.plateau_patience && !has_learnt && !has("diverging") &&
      !has("vanishing")) {
    flag("plateau",
         fmt::format("the loss hasn't improved on {:.3g} for {} steps", best_mean_,
                     options_.plateau_patience),
         "Try another learning rate (find_lr), and check that the optimizer steps this model");
  }
}

void Health::check_scale(const StepStatistics& statistics, bool overflowed) {
  // A scaler starts high on purpose, and finds its level by overflowing.
  constexpr double kLowScale = 256;
  const double scale = statistics.scale.value_or(1);
  // The scale falls one step after the gradients overflow, and that is not a second overflow.
  const bool was_counted = std::exchange(last_overflowed_, overflowed);
  const bool bad = overflowed || (scale < scale_.value_or(0) && !was_counted);
  const bool is_static = was_counted && scale == scale_;
  scale_has_held_ |= is_static || (!bad && scale_.has_value());
  overflows_ = bad ? overflows_ + 1 : 0;
  scale_ = scale;
  if (overflows_ >= options_.overflow_patience && (scale_has_held_ || scale < kLowScale) &&
      !has("loss_nan") && !has("loss_inf") && !has("overflow")) {
    const auto* origin =
        last_with(statistics.gradients, [](auto& l) { return !std::isfinite(l.norm); });
    flag(
        "overflow",
        fmt::format("fp16 gradient overflow{} in {} steps in a row, with the loss scale at {:g}",
                    origin != nullptr ? " from " + origin->layer : "", overflows_, scale),
        is_static ? "Lower the scale, or let it be dynamic" : "Use bf16, or lower " + lower_rate());
  }
}

void Health::check_norm(std::span<const LayerGradientNorm> layers, double norm) {
  constexpr double kOverEarly = 3;
  // A converged model's gradients are tiny except on a hard batch, so a spike must exceed the early
  // norms too.
  const bool is_large =
      is_warm() && std::ssize(norms_) >= kFewSteps && norm > kOverEarly * largest_early_norm_;
  if (const double usual = is_large ? median_of_last(norms_, options_.window) : 0;
      usual > 0 && norm > options_.spike_factor * usual && !has("diverging")) {
    flag("spike",
         fmt::format("the gradient norm spiked to {:.3g} from a usual {:.3g}, most in {}", norm,
                     usual, std::ranges::max_element(layers, {}, &LayerGradientNorm::norm)->layer),
         "Clip the gradients, and look at that batch");
  }
  if (!is_warm() || std::ssize(norms_) < kFewSteps) {
    largest_early_norm_ = std::max(largest_early_norm_, norm);
  }
  push(norms_, norm, options_.window);
}

void Health::check_vanishing(const StepStatistics& statistics, double norm) {
  constexpr double kConverged = 0.1;
  // With a scaler, the gradients may still be scaled, so the threshold is relative to their norm.
  const double least = options_.vanish_threshold * (statistics.scale ? std::max(1.0, norm) : 1);
  const bool converged = std::abs(statistics.loss) < kConverged * std::abs(first_loss_.value_or(0));
  const auto& layers = statistics.gradients;
  const auto alive = std::ranges::find_if(layers, [&](auto& layer) { return layer.norm >= least; });
  vanishing_checks_ = alive != layers.begin() && !converged ? vanishing_checks_ + 1 : 0;
  if (is_warm() && vanishing_checks_ >= kFewSteps && !has("diverging")) {
    const auto& origin = *std::prev(alive);
    flag("vanishing",
         fmt::format("the gradients are vanishing from {} back to the input (norm {:.1e})",
                     origin.layer, origin.norm),
         "Add residual connections or normalization, or use an activation that does not saturate");
  }
}

void Health::add(const StepStatistics& statistics) {
  ++steps_;
  check_loss(statistics.loss);
  double norm = 0;
  for (const auto& layer : statistics.gradients) {
    norm = std::hypot(norm, layer.norm);
  }
  const auto* broken =
      last_with(statistics.gradients, [](auto& l) { return !std::isfinite(l.norm); });
  if (statistics.scale) {
    check_scale(statistics, statistics.skipped || broken != nullptr);
  } else if (broken != nullptr && std::isfinite(statistics.loss) && !has("diverging") &&
             !options_.may_be_scaled && !has("gradients_not_finite")) {
    flag("gradients_not_finite", "the gradients are NaN or Inf, from " + broken->layer + " on",
         "Look after that layer for a sqrt, log or division at zero, or lower " + lower_rate());
  }
  if (broken == nullptr && !statistics.gradients.empty()) {
    check_norm(statistics.gradients, norm);
    check_vanishing(statistics, norm);
  }
}

std::optional<std::string> Health::summary() const {
  if (steps_ == 0) {
    return std::nullopt;
  }
  auto text = findings_.empty()
                  ? fmt::format("training health: no issues detected in {} steps", steps_)
                  : fmt::format("training health: {} issue(s) flagged", findings_.size());
  for (const auto& finding : findings_) {
    text.append("\n  ").append(finding.text());
  }
  return text;
}

}  // namespace autotrainer

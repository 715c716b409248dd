// Checks training data for non-finite values, unscaled inputs, class imbalance and overlap with the
// validation data.

#include "autotrainer/data/checks.h"

#include <ATen/ATen.h>

#include <algorithm>
#include <cmath>
#include <iomanip>
#include <sstream>
#include <unordered_map>

#include "base/text.h"

namespace autotrainer {
namespace {

using Findings = std::vector<std::string>;

constexpr double kImbalance = 10;

double number(const at::Tensor& tensor) { return tensor.item<double>(); }

void add(Findings& findings, const auto&... parts) {
  std::ostringstream text;
  ((text << std::setprecision(4) << "data check: ") << ... << parts);
  findings.push_back(text.str());
}

/// Returns the tensor's finite values, and adds a finding if there are others.
at::Tensor finite_part(Findings& findings, const at::Tensor& tensor, const char* what) {
  const auto values = tensor.detach().to(at::kCPU, at::kDouble).flatten();
  auto finite = values.index({values.isfinite()});
  if (const auto odd = values.numel() - finite.numel(); odd > 0) {
    add(findings, "the ", what, " hold ", count_of(odd, "non-finite value"),
        " (NaN or Inf). Drop or fill them");
  }
  return finite;
}

bool is_constant(const at::Tensor& values) {
  return values.numel() > 1 && number(values.min()) == number(values.max());
}

void check_inputs(Findings& findings, const at::Tensor& inputs) {
  constexpr double kLarge = 10;
  const auto values = finite_part(findings, inputs, "inputs");
  if (values.numel() < 2) {
    return;
  }
  const double most = number(values.max());
  const double mean = number(values.mean());
  const double spread = number(values.std());
  const bool are_ids = !inputs.is_floating_point() && inputs.scalar_type() != at::kByte;
  const bool are_levels = number(values.min()) >= 0 && most > 100 && most <= 255 &&
                          (inputs.dim() > 2 || values.equal(values.round()));
  if (is_constant(values) || (inputs.size(0) > 1 && (inputs == inputs[0]).all().item<bool>())) {
    add(findings, "the inputs are constant, so nothing can be learnt. Check the preprocessing");
  } else if (!are_ids && are_levels) {
    add(findings, "the inputs look like raw 0-255 pixels. Divide them by 255");
  } else if (!are_ids && std::max(std::abs(mean), spread) > kLarge) {
    add(findings, "the inputs are not standardized (mean ", mean, ", std ", spread,
        "). Subtract each feature's mean and divide by its std");
  }
}

void check_classes(Findings& findings, const at::Tensor& labels) {
  constexpr std::int64_t kIgnored = -100;
  const auto counts =
      std::get<2>(at::_unique2(labels.index({labels != kIgnored}), false, false, true));
  if (counts.numel() == 1 && labels.numel() > 1) {
    add(findings, "the targets are of a single class. Check the labels and the split");
  }
  // With few samples for each class, or thousands of tokens, the rarest class's count is noise.
  if (counts.numel() > 1 && labels.numel() >= 5 * counts.numel() * counts.numel() / 2 &&
      number(counts.max()) >= kImbalance * number(counts.min())) {
    add(findings, "class imbalance of ", std::lround(number(counts.max()) / number(counts.min())),
        ":1, at which accuracy misleads. Judge by metric f1, or weight the classes");
  }
}

void check_targets(Findings& findings, const at::Tensor& targets, std::string_view loss) {
  const auto values = finite_part(findings, targets, "targets");
  const bool has_columns = targets.dim() == 2 && targets.size(1) > 1;
  if (loss == "cross_entropy" && has_columns && targets.is_floating_point()) {
    check_classes(findings, targets.argmax(1).cpu());
  } else if (loss == "cross_entropy" || loss == "bce") {
    check_classes(findings, values.round());
  } else if (is_constant(values)) {
    add(findings, "the targets are constant, so there is nothing to predict. Check their column");
  }
}

at::Tensor as_rows(const at::Tensor& tensor) {
  return tensor.detach().reshape({tensor.dim() > 0 ? tensor.size(0) : 1, -1});
}

/// Returns the log-likelihood ratio by which `hits` of `count` speak against the rate `expected`.
double evidence_against(double expected, double hits, double count) {
  const auto term = [&](double seen, double rate) {
    return seen > 0 ? seen * std::log(seen / (rate * count)) : 0;
  };
  return term(hits, expected) + term(count - hits, 1 - expected);
}

/// Returns whether `shared` of `held_out` rows are more than a clean split would give, if
/// `repeated` of the `trained` rows have a twin. In a clean split those two shares are alike.
bool is_leak(double shared, double held_out, double repeated, double trained, double chance) {
  constexpr double kSure = 9;
  constexpr double kRare = 0.01;
  if (shared * trained <= repeated * held_out) {
    return false;
  }
  if (chance * trained * held_out < kRare && shared * trained > 1.5 * repeated * held_out &&
      repeated < kRare * trained) {
    return true;  // Such rows are never equal by accident, so even one counts.
  }
  // Twins come in pairs, so the training rows are only half as many observations.
  const double pooled = (shared + (repeated / 2)) / (held_out + (trained / 2));
  return evidence_against(pooled, shared, held_out) +
             evidence_against(pooled, repeated / 2, trained / 2) >
         kSure;
}

/// Returns whether the share of held-out rows that are also training rows is beyond the error of
/// its Good-Turing estimate, which is large if the training rows cover most of a few possible
/// values.
bool exceeds_coverage(double share, const std::unordered_map<std::uint64_t, int>& seen,
                      double trained) {
  constexpr double kDeviations = 4;
  const auto occurring = [&](int times) {
    return static_cast<double>(
        std::ranges::count_if(seen, [&](auto& entry) { return entry.second == times; }));
  };
  const double once = occurring(1);
  const double deviation = std::sqrt(once + (2 * occurring(2)) - (once * once / trained)) / trained;
  return share - (1 - (once / trained)) > kDeviations * deviation;
}

}  // namespace

Findings check_data(const at::Tensor& inputs, const at::Tensor& targets, std::string_view loss) {
  Findings findings;
  if (inputs.defined() && inputs.dim() > 0 && inputs.layout() == at::kStrided) {
    check_inputs(findings, inputs);
  }
  if (targets.defined()) {
    check_targets(findings, targets, loss);
  }
  return findings;
}

std::vector<std::uint64_t> hash_rows(const std::vector<at::Tensor>& columns) {
  std::vector<std::uint64_t> hashes;
  for (const auto& column : columns) {
    if (column.numel() == 0 || column.dim() == 0 || column.layout() != at::kStrided) {
      continue;
    }
    const auto rows = as_rows(column).cpu().contiguous();
    const auto* bytes = static_cast<const char*>(rows.const_data_ptr());
    const auto width = rows.nbytes() / rows.size(0);
    hashes.resize(std::max<std::size_t>(hashes.size(), rows.size(0)));
    for (std::int64_t i = 0; i < rows.size(0); ++i) {
      hashes[i] = (31 * hashes[i]) + std::hash<std::string_view>()({bytes + (i * width), width});
    }
  }
  return hashes;
}

double chance_of_equal_rows(const std::vector<at::Tensor>& columns) {
  constexpr std::int64_t kShifts = 5;
  double chance = 1;
  for (const auto& column : columns) {
    if (column.numel() == 0 || column.dim() == 0 || column.layout() != at::kStrided) {
      continue;
    }
    // Rows are compared with distant ones, since the data may be sorted.
    const auto rows = as_rows(column).cpu();
    auto equal = at::zeros({rows.size(1)}, at::kDouble);
    for (std::int64_t i = 1; i <= kShifts; ++i) {
      equal += rows.eq(rows.roll(std::max(i, rows.size(0) / (i + 1)), 0)).sum(0);
    }
    chance *= number((equal / (kShifts * rows.size(0))).prod());
  }
  return chance;
}

Findings check_overlap(const std::vector<std::uint64_t>& training,
                       const std::vector<std::uint64_t>& validation, double chance) {
  std::unordered_map<std::uint64_t, int> seen;
  std::ranges::for_each(training, [&](auto row) { ++seen[row]; });
  const auto repeated = std::ranges::count_if(training, [&](auto row) { return seen[row] > 1; });
  const auto shared =
      std::ranges::count_if(validation, [&](auto row) { return seen.contains(row); });
  Findings findings;
  const auto held_out = static_cast<double>(validation.size());
  const auto trained = static_cast<double>(training.size());
  if (is_leak(static_cast<double>(shared), held_out, static_cast<double>(repeated), trained,
              chance) &&
      exceeds_coverage(static_cast<double>(shared) / held_out, seen, trained)) {
    add(findings, "train/validation overlap: ", shared, " of ", validation.size(),
        " validation samples that were looked at are also training samples, so scores will be too "
        "good. Split the data again");
  }
  return findings;
}

std::int64_t rows_to_check(std::int64_t elements_in_a_row) {
  constexpr std::int64_t kElements = 1 << 23;
  return std::clamp<std::int64_t>(kElements / std::max<std::int64_t>(1, elements_in_a_row), 32,
                                  2048);
}

std::int64_t first_non_finite_row(const at::Tensor& tensor) {
  if (!tensor.defined() || !tensor.is_floating_point() || tensor.numel() == 0 ||
      tensor.layout() != at::kStrided) {
    return -1;
  }
  const auto rows = as_rows(tensor).isfinite().all(1).logical_not().nonzero();
  return rows.numel() > 0 ? rows[0].item<std::int64_t>() : -1;
}

std::string describe_values(const at::Tensor& rows) {
  std::ostringstream text;
  if (rows.defined() && rows.numel() > 0 && rows.layout() == at::kStrided) {
    const auto values = as_rows(rows).to(at::kCPU, at::kDouble).abs();
    // The weights make the sum depend on the order of the values.
    const auto weights = at::linspace(1, 2, values.size(1), at::kDouble);
    const auto sums = (values * weights).mean(1);
    for (std::int64_t i = 0; i < sums.size(0); ++i) {
      text << std::setprecision(3) << number(sums[i]) << ' ';
    }
  }
  return text.str();
}

}  // namespace autotrainer

#pragma once

// Declares checks that find common faults in training data. Each finding starts with "data check:"
// and names its remedy.

#include <ATen/core/Tensor.h>

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

#pragma GCC visibility push(default)
namespace autotrainer {

/// Returns the faults found in some samples, given one to a row. Either tensor may be undefined.
/// `loss` is "cross_entropy" or "bce" for classification, and anything else for regression.
std::vector<std::string> check_data(const at::Tensor& inputs, const at::Tensor& targets,
                                    std::string_view loss);

/// Returns one hash for each row. Equal rows have equal hashes.
std::vector<std::uint64_t> hash_rows(const std::vector<at::Tensor>& columns);

/// Estimates the chance that two independent samples are equal, from how often each feature's
/// values are. It is near zero unless the samples are of a few discrete features.
double chance_of_equal_rows(const std::vector<at::Tensor>& columns);

/// Returns a finding if more validation rows are among the training rows than a clean split would
/// give. `chance` is the result of `chance_of_equal_rows`.
std::vector<std::string> check_overlap(const std::vector<std::uint64_t>& training,
                                       const std::vector<std::uint64_t>& validation,
                                       double chance = 0);

/// Returns how many rows the checks look at, for rows of this size.
std::int64_t rows_to_check(std::int64_t elements_in_a_row);

/// Returns the first row that has a NaN or infinite value, or -1 if there is none.
std::int64_t first_non_finite_row(const at::Tensor& tensor);

/// Returns a short text that identifies the rows' values. It keeps three digits for each row, so
/// that rounding differences between CPUs do not change it.
std::string describe_values(const at::Tensor& rows);

}  // namespace autotrainer
#pragma GCC visibility pop

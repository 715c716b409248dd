#pragma once

// Each finding starts "data check:", and names its remedy.

#include <ATen/core/Tensor.h>

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

namespace autotrainer {

/// Of a sample of the data, with a row for each. Either may be undefined. `loss` is "cross_entropy"
/// or "bce" for classes, and anything else for quantities.
std::vector<std::string> check_data(const at::Tensor& inputs, const at::Tensor& targets,
                                    std::string_view loss);

/// One number for each row, equal for equal rows.
std::vector<std::uint64_t> hash_rows(const std::vector<at::Tensor>& columns);

std::vector<std::string> check_overlap(const std::vector<std::uint64_t>& training,
                                       const std::vector<std::uint64_t>& validation);

/// How many rows the checks look at, for rows of this size.
std::int64_t rows_to_check(std::int64_t elements_in_a_row);

/// The first row in which it is NaN or infinite; -1 if there is none.
std::int64_t first_non_finite_row(const at::Tensor& tensor);

/// A few digits of each of some rows, which the last bits of another CPU leave as they are.
std::string describe_values(const at::Tensor& rows);

}  // namespace autotrainer

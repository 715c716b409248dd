#pragma once

// The default search spaces of scikit-learn's, XGBoost's and LightGBM's estimators.

#include <set>
#include <string>
#include <vector>

#pragma GCC visibility push(default)
namespace autotrainer {

/// Returns the space as a JSON object in the form of `tune`'s `space`. `classes` are the names of
/// the estimator's class and its bases, and `parameters` those that it takes. Throws if no space
/// fits.
std::string estimator_space(const std::vector<std::string>& classes,
                            const std::set<std::string>& parameters, bool has_linear_kernel);

}  // namespace autotrainer
#pragma GCC visibility pop

// The table of what is worth searching for each kind of estimator.

#include "search/estimator_space.h"

#include <algorithm>
#include <stdexcept>

#include "base/format.h"
#include "base/json.h"

namespace autotrainer {
namespace {

// Each row has the starts of class names, and their space. The first row that matches counts.
constexpr auto kEstimatorSpaces = R"([
  [["XGB"], {
    "learning_rate": ["loguniform", 0.01, 0.3], "n_estimators": ["int", 50, 500],
    "subsample": ["uniform", 0.5, 1], "colsample_bytree": ["uniform", 0.4, 1],
    "reg_lambda": ["loguniform", 1e-3, 30], "max_depth": ["int", 2, 10],
    "min_child_weight": ["loguniform", 0.5, 20]}],
  [["LGBM"], {
    "learning_rate": ["loguniform", 0.01, 0.3], "n_estimators": ["int", 50, 500],
    "subsample": ["uniform", 0.5, 1], "colsample_bytree": ["uniform", 0.4, 1],
    "reg_lambda": ["loguniform", 1e-3, 30], "num_leaves": ["int", 4, 128],
    "min_child_samples": ["int", 5, 60]}],
  [["RandomForest", "ExtraTrees"], {
    "max_depth": ["int", 2, 30], "min_samples_leaf": ["int", 1, 16],
    "n_estimators": ["int", 100, 300], "max_features": ["uniform", 0.1, 1]}],
  [["DecisionTree"], {"max_depth": ["int", 2, 30], "min_samples_leaf": ["int", 1, 16]}],
  [["GradientBoosting"], {
    "learning_rate": ["loguniform", 0.01, 0.3], "n_estimators": ["int", 50, 500],
    "subsample": ["uniform", 0.5, 1], "max_depth": ["int", 2, 6],
    "min_samples_leaf": ["int", 1, 30]}],
  [["HistGradientBoosting"], {
    "learning_rate": ["loguniform", 0.01, 0.3], "max_iter": ["int", 50, 400],
    "max_leaf_nodes": ["int", 4, 128], "min_samples_leaf": ["int", 5, 60],
    "l2_regularization": ["loguniform", 1e-3, 30]}],
  [["LogisticRegression", "LinearSV"], {"C": ["loguniform", 1e-3, 1e3]}],
  [["LinearRegression"], {"fit_intercept": ["categorical", [true, false]]}],
  [["Ridge", "Lasso", "Huber", "Poisson", "Gamma", "Tweedie", "Quantile"], {
    "alpha": ["loguniform", 1e-4, 100]}],
  [["ElasticNet"], {"alpha": ["loguniform", 1e-4, 100], "l1_ratio": ["uniform", 0.05, 1]}],
  [["SGD"], {"alpha": ["loguniform", 1e-7, 0.1]}],
  [["BayesianRidge", "ARD"], {
    "alpha_1": ["loguniform", 1e-8, 1], "lambda_1": ["loguniform", 1e-8, 1]}],
  [["Perceptron"], {"penalty": ["categorical", ["l2", "l1"]], "alpha": ["loguniform", 1e-7, 0.1]}],
  [["SV"], {"C": ["loguniform", 1e-3, 1e3], "gamma": ["loguniform", 1e-5, 10]}],
  [["NuSV"], {"nu": ["uniform", 0.05, 0.7], "gamma": ["loguniform", 1e-5, 10]}]
])";

bool row_fits(const Json& row, const std::string& name, const std::set<std::string>& parameters) {
  const auto starts = row[0].get<std::vector<std::string>>();
  bool fits = std::ranges::any_of(starts, [&](auto& start) { return name.starts_with(start); });
  for (const auto& entry : row[1].items()) {
    fits = fits && parameters.contains(entry.key());
  }
  return fits;
}

}  // namespace

std::string estimator_space(const std::vector<std::string>& classes,
                            const std::set<std::string>& parameters, bool has_linear_kernel) {
  auto rows = Json::parse(kEstimatorSpaces);
  for (const auto& name : classes) {
    for (auto& row : rows) {
      if (row_fits(row, name, parameters)) {
        if (has_linear_kernel) {
          row[1].erase("gamma");
        }
        return dump(row[1]);
      }
    }
  }
  throw std::invalid_argument(fmt::format(
      "There is no default space for {}. Pass one, as space={{'name': ('loguniform', low, high)}}.",
      classes.at(0)));
}

}  // namespace autotrainer

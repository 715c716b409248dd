#pragma once

// Weighs the batches and ranks of one optimizer step, so that the step is that of the joined batch.

#include <ATen/core/Tensor.h>

#include <functional>
#include <optional>
#include <string>
#include <vector>

#include "train/loss_terms.h"

#pragma GCC visibility push(default)
namespace autotrainer {

/// Returns the mean of a number over the ranks. All of them must call it.
using MeanOverRanks = std::function<double(double)>;

/// How a batch's loss enters the loss of the joined batch.
struct Contribution {
  double weight = 0;
  bool is_sum = false;     ///< If so, it is added as it is, and has no weight.
  bool is_known = true;    ///< If not, the weight is the number of samples.
  std::string doubt = {};  ///< Why the step may differ from the joined batch's, or nothing.
  std::string note = {};   ///< What is assumed of the loss that its user should know, or nothing.
};

/// Makes the gradients of a step those of a weighted mean, whose total is known only at its end.
/// They stay near their final size throughout, so that fp16 overflows no sooner than usual.
class Weighing {
 public:
  struct Factors {
    double earlier = 1;  ///< The factor for the gradients that the step has so far.
    double loss = 1;
  };

  /// Returns the factors to apply before a backward pass. `progress` is the fraction of the step
  /// that is expected to be done after it, and 1 for the last batch. `mean` is needed if that pass
  /// averages gradients over ranks.
  Factors add(double weight, double progress, const MeanOverRanks& mean);
  /// Does the same for a counted loss. A sum is multiplied by `ranks`, which average gradients.
  Factors join(const Contribution& part, double progress, const MeanOverRanks& mean, int ranks);
  /// Returns the factor for the gradients of a step that ends early, before they are averaged.
  double finish(const MeanOverRanks& mean) { return add(0, 1, mean).earlier; }

 private:
  double total_ = 0;
  double divisor_ = 0;  ///< What the weighted sum of the gradients so far has been divided by.
};

/// Throws if some batches of a step have a weight and others have none.
void check_weighing(bool has_weight, bool earlier_had_weight);

/// Finds the contribution of each loss that one function computes.
class TargetCounter {
 public:
  /// `samples` is the weight of a loss whose graph does not show what it averages over.
  Contribution count(const at::Tensor& loss, double samples);

 private:
  struct FirstSum {
    double factor;
    bool is_by_samples;
  };

  Contribution count_sum(const std::vector<LossTerm>& terms, double samples);
  bool keeps_proportions(std::vector<double> counts);

  std::vector<double> proportions_;  ///< Those of the last loss's terms.
  std::optional<FirstSum> first_sum_;
};

/// Multiplies the gradients of these parameters in place.
void scale_gradients(const std::vector<at::Tensor>& parameters, double factor);

}  // namespace autotrainer
#pragma GCC visibility pop

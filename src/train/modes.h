#pragma once

// Decides which modules of a C++ model are in training mode in our loops.

#include <string>

#include "autotrainer/train/model.h"

#pragma GCC visibility push(default)
namespace autotrainer {

/// Returns the submodules that stay in evaluation mode while the model trains. Inside a model that
/// is in training mode, evaluation mode is the program's choice, and stays. A model that is itself
/// in evaluation mode was only loaded or validated, and only its frozen parts stay.
std::vector<std::shared_ptr<torch::nn::Module>> kept_in_eval(const Model& model);

/// Returns whether training normalizes any layer by the statistics of its batch.
bool has_batch_norm(const Model& model);

/// Puts the model in training mode, but for the submodules that `kept_in_eval` returns.
void start_training(const Model& model);

/// Returns a message that names the outermost of the modules that stay in evaluation mode, or
/// nothing if there are none. `names` has each parent just before its children.
std::string describe_kept(const std::vector<std::string>& names);
std::string describe_kept(const Model& model);

/// Puts the model in evaluation mode, but for batch norm, which must keep using the batch, and
/// recurrent layers, which have no backward pass in that mode under cuDNN.
void switch_off_dropout(const Model& model);

}  // namespace autotrainer
#pragma GCC visibility pop

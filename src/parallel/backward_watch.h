#pragma once

// Declares the watch that tells when a backward pass over a model ends, and whether the model's
// parameters are still those that a reducer was made for.

#include <ATen/core/Tensor.h>

#include <functional>
#include <memory>
#include <vector>

#pragma GCC visibility push(default)
namespace autotrainer {

/// Calls `listener` at the very end of each pass that has computed a gradient for one of
/// `parameters`, even if that was cast or unfrozen meanwhile. A nested pass, as in reentrant
/// checkpointing, does not count.
class BackwardWatch {
 public:
  /// A callback that is told whether the pass added to `grad`, as `autograd::grad` does not.
  using Listener = std::function<void(bool accumulates)>;

  BackwardWatch(const std::vector<at::Tensor>& parameters, Listener listener);
  BackwardWatch(const BackwardWatch&) = delete;
  BackwardWatch& operator=(const BackwardWatch&) = delete;
  ~BackwardWatch();

  /// Also reports passes over these parameters, which the other methods still count as unknown.
  void listen_to(const std::vector<at::Tensor>& parameters);

  /// Returns whether no parameter has been cast, moved, resized, frozen or unfrozen. A cast there
  /// and back counts, since it gives the parameter a new gradient accumulator.
  bool is_current() const;
  /// Returns whether these are the watched parameters.
  bool watches(const std::vector<at::Tensor>& parameters) const;
  /// Returns the parameters that are not watched, or have changed their shape.
  std::vector<at::Tensor> unknown_among(const std::vector<at::Tensor>& parameters) const;

 private:
  class Passes;
  class Hook;
  struct Entry;

  /// Gives the parameter a Hook, unless it has one. Returns whether it got one.
  bool attach(const at::Tensor& parameter) const;

  std::shared_ptr<Passes> passes_;
  std::vector<Entry> entries_;
  std::vector<at::Tensor> hooked_;
};

}  // namespace autotrainer
#pragma GCC visibility pop

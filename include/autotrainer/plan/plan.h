#pragma once

// The plan of `prepare`: what fixed rules decide about a model before anything is measured.

#include <string>
#include <vector>

#include "autotrainer/base/finding.h"
#include "autotrainer/base/log.h"
#include "autotrainer/plan/resources.h"
#include "autotrainer/plan/traits.h"

#pragma GCC visibility push(default)
namespace autotrainer {

/// One decision of a plan, worded for the user.
struct Choice {
  std::string what;
  std::string reason;
};

enum class Strategy : std::uint8_t { alone, ddp, fsdp, deepspeed };

/// What is put around the model, from the inside out: checkpointing, sharding, the compile of
/// `Settings`, offloading of activations, DDP.
struct Wrapping {
  Strategy strategy = Strategy::alone;
  bool gradient_checkpointing = false;
  bool activation_offload = false;
  bool cpu_offload = false;
  bool bf16_parameters = false;  ///< FSDP gathers and computes in bf16, and reduces in fp32.
  bool static_graph = false;
  bool find_unused_parameters = false;
};

/// What fixed rules make of a request. With `autotune`, they leave the settings to the search.
struct Plan {
  std::string device = {};
  Settings settings = {};
  Wrapping wrapping = {};
  bool grow_batch = false;
  std::vector<Choice> choices = {};
  std::vector<Finding> notes = {};  ///< Options that were ignored, and limits that were met.
  std::string summary = {};         ///< One line that names every choice.
};

/// Throws for a request that contradicts itself.
void validate(const Request& request);

/// Makes the plan. It probes nothing, so that any machine can be a test fixture.
Plan plan(const Machine& machine, const Job& job, const Traits& traits, const Request& request);

/// Whether the model will be sharded, and so need not fit on one device.
bool will_shard(const Job& job, const Traits& traits, const Request& request);

/// Returns whether added workers would cost more than they save.
bool is_quicker_alone(const LoaderTraits& loader);
inline constexpr auto kQuickerAlone = "its batches take less time to make than workers would cost";

/// Returns whether a GPU should use cudnn.benchmark, which is a rule even under `autotune`.
bool wants_cudnn_benchmark(const Traits& traits, const Request& request);

/// Returns whether cuDNN's timing is worth its cost on this GPU, or was asked for by name.
bool is_cudnn_timing_worthwhile(const Gpu& gpu, const Request& request);

/// Logs the notes and the summary, and at the debug level each choice with its reason.
void announce(const Plan& plan, const Log& log);

/// Returns bf16 from compute capability 8.0. Older GPUs only emulate it, and get fp16.
Precision half_precision_of(const Gpu& gpu);

}  // namespace autotrainer
#pragma GCC visibility pop

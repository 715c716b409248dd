#pragma once

#include <cstdint>
#include <optional>
#include <string>

#include "autotrainer/plan/settings.h"

namespace autotrainer {

// An "obstacle" is the reason that something cannot be used. It is empty when there is none.

struct LoaderTraits {
  std::int64_t batch_bytes = 0;
  bool pinnable = true;  ///< Whether its batches are in host memory.
  bool can_persist = true;
  std::string native_obstacle = {};
  std::string worker_obstacle = {};
  std::string resize_obstacle = {};
};

/// What a front end found out about the user's model, optimizer, loader and process.
struct Traits {
  Settings current = {};        ///< How it would run if we changed nothing.
  std::optional<int> gpu = {};  ///< Where it will run: an index into Machine::gpus.
  int layers = 0;
  Precision weights = Precision::fp32;  ///< The coarsest type among the parameters.
  bool convolutions = false;            ///< Of any dimension.
  bool image_weights = false;           ///< 4-D parameters, to which channels_last applies.
  bool dropout = false;                 ///< Whether it may draw masks.
  std::string dropout_obstacle = {};
  bool tf32_set_by_user = false;
  bool threads_set_by_user = false;
  bool deterministic = false;
  std::string fusion_obstacle = {};
  std::string layout_obstacle = {};
  std::optional<std::string> compile_obstacle = {};  ///< Unset where there is no torch.compile.
  std::optional<std::string> graph_obstacle = {};    ///< Unset where we capture no whole step.
  std::optional<LoaderTraits> loader = {};
  std::optional<std::int64_t> batch_size = {};  ///< Unset without a loader; 0 if that has none.
  std::string spread_obstacle = {};             ///< To DDP and FSDP alike.
  std::string checkpoint_obstacle = {};
  /// Whether FSDP could gather it in another type: not in C++, nor beside running statistics.
  bool casts_shards = false;
};

/// What the user asked for. The members are those of `prepare`.
struct Request {
  bool optimize = true;
  std::optional<bool> amp = {};
  bool compile = false;
  CompileMode compile_mode = CompileMode::standard;
  bool auto_bs = false;
  bool fsdp = false;
  bool cpu_offload = false;
  bool static_graph = false;
  bool find_unused_parameters = false;
  bool gradient_checkpointing = false;
  bool activation_offload = false;
  bool autotune = false;
  bool owns_step = false;  ///< Whether we run the step, as after `autotune`, or the user's loop.
  bool allow_cudagraphs = true;
  bool sets_max_bs = false;  ///< To other than its default.
  bool sets_search = false;  ///< Its budget or its cache, likewise.

  bool lower_precision() const { return amp.value_or(optimize); }
};

}  // namespace autotrainer

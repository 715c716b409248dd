#include "autotrainer/plan/candidates.h"

#include <algorithm>
#include <set>

#include "autotrainer/plan/plan.h"
#include "base/format.h"

namespace autotrainer {
namespace {

std::string first_of(std::initializer_list<std::string> obstacles) {
  const auto* found = std::ranges::find_if(obstacles, [](auto& text) { return !text.empty(); });
  return found == obstacles.end() ? "" : *found;
}

std::string when(bool condition, const char* obstacle) { return condition ? obstacle : ""; }

class SpaceBuilder {
 public:
  SpaceBuilder(const Machine& machine, const Job& job, const Traits& traits, const Request& request)
      : cpu_(machine.cpu),
        gpu_(traits.gpu ? &machine.gpus.at(*traits.gpu) : nullptr),
        job_(job),
        share_(share_of(machine, job)),
        traits_(traits),
        request_(request) {}

  SearchSpace build() && {
    space_.baseline = traits_.current;
    space_.baseline.threads = threads_of(share_, job_, traits_);
    // torch keeps the first plan that it finds for a convolution, so no later trial could show it.
    space_.baseline.cudnn_benchmark |= gpu_ != nullptr && wants_cudnn_benchmark(traits_, request_);
    space_.weights = traits_.weights;
    space_.tf32_convolutions = has_tf32() && traits_.convolutions;
    space_.hardware = fmt::format("{} {} {}/{} {}", cpu_.model, cpu_.vector_isa, share_.threads,
                                  share_.cores, gpu_ != nullptr ? gpu_->name : "");
    space_.hardware += job_.world_size > 1 ? fmt::format(" on {} ranks", job_.world_size) : "";
    if (traits_.loader) {
      add_loader(*traits_.loader);
    }
    add_flag("fused optimizer", &Settings::fused_optimizer, traits_.fusion_obstacle);
    gpu_ != nullptr ? add_gpu_kernels() : add_cpu_kernels();
    if (traits_.image_weights) {  // After precision, on which its gain depends.
      add_flag(
          "channels_last", &Settings::channels_last,
          first_of({when(will_shard(job_, traits_, request_), "FSDP shards contiguous weights"),
                    traits_.layout_obstacle}));
    }
    add_threads();
    if (gpu_ != nullptr && traits_.graph_obstacle) {
      add_whole_step_graph(*traits_.graph_obstacle);
    }
    if (traits_.compile_obstacle) {
      add_compile_modes(*traits_.compile_obstacle);
    }
    return std::move(space_);
  }

 private:
  bool has_tf32() const { return gpu_ != nullptr && half_precision_of(*gpu_) == Precision::bf16; }

  std::string precision_obstacle() const {
    return when(!request_.lower_precision(), request_.amp ? "amp is off" : "optimize is off");
  }

  std::string graph_obstacle() const {
    return first_of({when(!request_.allow_cudagraphs, "CUDA graphs are not allowed"),
                     when(job_.world_size > 1, "a CUDA graph would leave out the other ranks"),
                     when(!request_.owns_step,
                          "CUDA graphs break loops that keep outputs or accumulate gradients; "
                          "autotune() tries them")});
  }

  void add(Candidate candidate) {
    auto changed = space_.baseline;
    candidate.change(changed);
    if (changed != space_.baseline) {
      space_.candidates.push_back(std::move(candidate));
    }
  }

  void add_flag(const char* label, bool Settings::* flag, const std::string& obstacle = {}) {
    add({.label = label, .change = [flag](Settings& s) { s.*flag = true; }, .obstacle = obstacle});
  }

  void add_precision(Precision precision, const std::string& obstacle) {
    add({.label = std::string(name_of(precision)),
         .change = [precision](Settings& s) { s.precision = precision; },
         .obstacle = first_of({precision_obstacle(), obstacle})});
  }

  void add_loader(const LoaderTraits& loader) {
    add({.label = "native loader",
         .change = [](Settings& s) { s.loader.native = true; },
         .obstacle = loader.native_obstacle,
         .needs_data_wait = traits_.current.loader.workers == 0});
    if (!traits_.current.loader.native) {
      add_workers(loader);
    }
    if (gpu_ != nullptr && loader.pinnable) {
      add({.label = "pin_memory",
           .change = [](Settings& s) { s.loader.pin_memory |= !s.loader.native; }});
    }
  }

  void add_workers(const LoaderTraits& loader) {
    const auto most = plan_workers(share_, loader.batch_bytes);
    const auto obstacle = first_of({loader.worker_obstacle, most.workers == 0 ? most.reason : ""});
    const int workers = std::max(1, most.workers);
    for (const int count : std::set{std::min(2, workers), workers}) {
      // The native loader has no workers, so on top of it this changes nothing.
      const auto change = [count, most, persist = loader.can_persist](Settings& s) {
        if (!s.loader.native) {
          s.loader.workers = count;
          s.loader.prefetch = std::max(1, most.prefetch);
          s.loader.persistent |= persist;
        }
      };
      add({.label = fmt::format("workers={}", count),
           .change = change,
           .obstacle = obstacle,
           .needs_data_wait = count > traits_.current.loader.workers});
    }
  }

  void add_cpu_kernels() {
    add_flag("memory pool", &Settings::memory_pool);
    if (traits_.image_weights) {
      add_flag("small conv", &Settings::small_conv);
    }
    if (traits_.dropout) {
      add_flag("fast dropout", &Settings::fast_dropout, traits_.dropout_obstacle);
    }
    add_precision(Precision::bf16, when(!cpu_.bf16, "this CPU has no bf16 instructions"));
  }

  void add_gpu_kernels() {
    const auto old_gpu = when(!has_tf32(), "it needs compute capability 8.0");
    add_flag("TF32", &Settings::tf32,
             first_of({precision_obstacle(), old_gpu,
                       when(traits_.tf32_set_by_user, "the matmul precision was set by hand")}));
    add_precision(Precision::bf16, old_gpu);
    add_precision(
        Precision::fp16,
        when(!request_.owns_step,
             "it needs a loss scaler, which an unchanged loop lacks; autotune() tries it"));
  }

  void add_threads() {
    std::set<int, std::greater<>> counts = {share_.threads, 1};
    if (gpu_ == nullptr) {
      counts.insert({std::max(1, share_.threads / 2), std::max(1, share_.threads / 4)});
    }
    for (const int count : counts) {
      add({.label = fmt::format("threads={}", count),
           .change = [count](Settings& s) { s.threads = count; },
           .obstacle = when(traits_.threads_set_by_user, "OMP_NUM_THREADS is set")});
    }
  }

  void add_whole_step_graph(const std::string& obstacle) {
    // LibTorch's own optimizers compute on the host, which a graph cannot replay.
    const auto change = [](Settings& s) { s.cuda_graph = s.fused_optimizer = true; };
    add({.label = "CUDA graph",
         .change = change,
         .obstacle = first_of({graph_obstacle(), obstacle, traits_.fusion_obstacle})});
  }

  /// A guess from cold compiles on two cores. It only has to keep hopeless ones from starting.
  double compile_seconds() const {
    const double parallel_share = 2.0 / std::min(8, std::max(2, share_.cores));
    return 10 + ((5 + (0.7 * traits_.layers)) * (0.4 + (0.6 * parallel_share)));
  }

  void add_compile(CompileMode mode, const std::string& obstacle) {
    const bool tunes_kernels = mode >= CompileMode::max_autotune;
    add({.label = "compile=" + std::string(name_of(mode)),
         .change = [mode](Settings& s) { s.compile = mode; },
         .obstacle = obstacle,
         .setup_seconds = compile_seconds() * (tunes_kernels ? 5 : 1)});
  }

  void add_compile_modes(const std::string& obstacle) {
    const auto no_graphs = graph_obstacle();
    std::set modes = {request_.compile ? request_.compile_mode : CompileMode::standard};
    if (!request_.compile && gpu_ != nullptr) {
      modes.insert({CompileMode::reduce_overhead, no_graphs.empty()
                                                      ? CompileMode::max_autotune
                                                      : CompileMode::max_autotune_no_cudagraphs});
    }
    for (const auto mode : modes) {
      const bool unasked_graphs = !request_.compile && Settings{.compile = mode}.uses_cuda_graphs();
      add_compile(mode, first_of({obstacle, unasked_graphs ? no_graphs : ""}));
    }
  }

  const Cpu& cpu_;
  const Gpu* gpu_;
  const Job& job_;
  Share share_;
  const Traits& traits_;
  const Request& request_;
  SearchSpace space_;
};

}  // namespace

SearchSpace search_space(const Machine& machine, const Job& job, const Traits& traits,
                         const Request& request) {
  return SpaceBuilder(machine, job, traits, request).build();
}

}  // namespace autotrainer

// Words the job and the hardware for `autotrainer info`, as text or JSON.

#include "autotrainer/plan/info.h"

#include <algorithm>

#include "autotrainer/plan/resources.h"
#include "base/format.h"
#include "base/json.h"
#include "base/text.h"
#include "plan/launch.h"

namespace autotrainer {
namespace {

std::string device_of(const Machine& machine, const Job& job) {
  try {
    const auto gpu = gpu_of(job, static_cast<int>(machine.gpus.size()));
    return gpu ? fmt::format("cuda:{}", *gpu) : "cpu";
  } catch (const std::invalid_argument&) {
    return "none: there are more ranks than GPUs";
  }
}

Json facts(const Machine& machine, const Job& found) {
  const bool would_launch = found.starter == Starter::none && found.mode == Mode::single;
  const auto job = would_launch ? job_to_launch(machine, found) : found;
  const auto share = share_of(machine, job);
  auto gpu_names = Json::array();
  for (const auto& gpu : machine.gpus) {
    gpu_names.push_back(gpu.name);
  }
  return {{"mode", std::string(name_of(job.mode))},
          {"nodes", job.nodes},
          {"procs_per_node", job.procs_per_node},
          {"world_size", job.world_size},
          {"gpus", machine.gpus.size()},
          {"master", fmt::format("{}:{}", job.master_addr, job.master_port)},
          {"rank", job.rank},
          {"local_rank", job.local_rank},
          {"device", device_of(machine, job)},
          {"gpu_names", gpu_names},
          {"cores", share.cores},
          {"numa_nodes", machine.cpu.numa_nodes},
          {"vector_isa", machine.cpu.vector_isa},
          {"cpu_bf16", machine.cpu.bf16},
          {"memory_bytes", share.memory_bytes},
          {"shared_memory_bytes", share.shared_memory_bytes}};
}

std::string plain(const Json& value) {
  if (value.is_array()) {
    return join(value.get<std::vector<std::string>>(), ", ");
  }
  return value.is_string() ? value.get<std::string>() : value.dump();
}

}  // namespace

std::string info_text(const Machine& machine, const Job& job) {
  constexpr std::string_view kBytes = "_bytes";
  const auto all = facts(machine, job);
  std::vector<std::string> lines;
  for (const auto& [key, value] : all.items()) {
    const bool is_size = key.ends_with(kBytes);
    auto label = key.substr(0, key.size() - (is_size ? kBytes.size() : 0));
    std::ranges::replace(label, '_', ' ');
    const auto text = is_size ? format_bytes(value.get<std::int64_t>()) : plain(value);
    if (!text.empty()) {
      lines.push_back(fmt::format("{:<14} : {}", label, text));
    }
  }
  return join(lines, "\n");
}

std::string info_json(const Machine& machine, const Job& job) { return dump(facts(machine, job)); }

}  // namespace autotrainer

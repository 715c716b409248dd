// Tests how ranks are launched: their cores, their GPUs, their variables and their network.

#include <numeric>

#include "autotrainer/system/network.h"
#include "base/files.h"
#include "catch.h"
#include "fixtures.h"
#include "launch/rank_registry.h"
#include "launch/start.h"
#include "plan/allocation.h"
#include "support.h"

using namespace autotrainer;

namespace {

Cpus span_of(int first, int count) {
  Cpus cpus(count);
  std::iota(cpus.begin(), cpus.end(), first);
  return cpus;
}

/// Two sockets of four cores; core n has the threads n and n + 8. A GPU on each of `sockets`.
Machine server(const std::vector<int>& sockets) {
  auto machine = cpu_machine();
  for (int core = 0; core < 8; ++core) {
    machine.cpu.cores.push_back({core, core + 8});
  }
  for (const int socket : sockets) {
    machine.gpus.push_back({.capability = 90, .near = span_of(4 * socket, 4)});
  }
  return machine;
}

}  // namespace

TEST_CASE("workers get whole cores near their GPU") {
  using Shares = std::vector<Cpus>;
  CHECK(share_cores(server({1, 0, 1}), 3) ==
        Shares{{4, 12, 5, 13}, {0, 8, 1, 9, 2, 10, 3, 11}, {6, 14, 7, 15}});
  CHECK(share_cores(server({}), 3) ==
        Shares{{0, 8, 1, 9}, {2, 10, 3, 11, 4, 12}, {5, 13, 6, 14, 7, 15}});
  CHECK(share_cores(server({}), 9) == Shares(9));

  auto far_side = server({1, 1});
  far_side.cpu.cores.resize(5);  // SLURM has granted one core on the GPUs' socket.
  CHECK(share_cores(far_side, 2) == Shares{{0, 8, 1, 9}, {2, 10, 3, 11, 4, 12}});
}

TEST_CASE("each worker of a launch finds itself in the planned job") {
  const auto plan = plan_launch(server({0, 0, 1, 1}), {.master_port = 7}, {}, {});
  REQUIRE(plan.workers.size() == 4);
  const auto job = detect_job(Environment(plan.workers[3].variables));
  CHECK(std::tuple(job.rank, job.world_size, job.nodes, job.master_port) == std::tuple(3, 4, 1, 7));
  CHECK(job.own_cores);
  CHECK(gpu_of(job, 4) == 3);
  CHECK(plan.workers[3].variables.at("NCCL_SOCKET_IFNAME") == "lo");
  CHECK_THROWS_WITH(plan_launch(server({0}), {}, {.nproc = 2}, {}), has("cannot share 1 GPU"));
}

TEST_CASE("for a script that says cuda:0, each worker sees its own GPU first") {
  const Environment chosen(Variables{{"CUDA_VISIBLE_DEVICES", "5, GPU-aa,2"}});
  const auto plan = plan_launch(server({0, 0, 1}), {}, {.own_gpu_first = true}, chosen);
  CHECK(plan.workers.at(1).variables.at("CUDA_VISIBLE_DEVICES") == "GPU-aa,2,5");
  CHECK(gpu_of(detect_job(Environment(plan.workers.at(1).variables)), 3) == 0);
  auto overwritten = plan.workers.at(1).variables;
  overwritten["CUDA_VISIBLE_DEVICES"] = "5,GPU-aa,2";
  CHECK(gpu_of(detect_job(Environment(overwritten)), 3) == 1);
  const Job task{.starter = Starter::srun, .local_rank = 1, .world_size = 4, .procs_per_node = 2};
  const auto worker = plan_launch(server({0, 1}), task, {.own_gpu_first = true}, {}).workers.at(0);
  CHECK(worker.variables.at("CUDA_VISIBLE_DEVICES") == "1,0");
}

TEST_CASE("a task of srun stays that task") {
  const Job task{.mode = Mode::slurm,
                 .starter = Starter::srun,
                 .world_size = 4,
                 .nodes = 2,
                 .master_addr = "node01"};
  const auto plan = plan_launch(server({0, 1}), task, {.nproc = 8}, {});
  REQUIRE(plan.workers.size() == 1);
  CHECK(plan.workers[0].variables.at("MASTER_ADDR") == "node01");
  CHECK_FALSE(plan.workers[0].variables.contains("NCCL_SOCKET_IFNAME"));
  CHECK_THAT(to_text(plan.notes), has("--nproc is ignored"));
}

TEST_CASE("only a process outside any job, with several GPUs, launches itself") {
  CHECK(should_auto_launch({}, 2, {}));
  CHECK_FALSE(should_auto_launch({}, 1, {}));
  CHECK_FALSE(should_auto_launch({.mode = Mode::slurm}, 2, {}));
  CHECK_FALSE(should_auto_launch({}, 2, Environment(Variables{{"RANK", "0"}})));
  CHECK_FALSE(should_auto_launch(job_in_group({}, 0, 1), 2, {}));
}

TEST_CASE("granted GPUs that are not visible fail the doctor") {
  const Job job{.mode = Mode::slurm, .allocation = {.tasks_on_node = 2, .gpus_on_node = 2}};
  CHECK(any_failure(check_allocation(server({}), job)));
  CHECK_FALSE(any_failure(check_allocation(server({0, 1}), job)));
  CHECK_THAT(to_text(check_allocation(server({0}), {.mode = Mode::slurm})), has("not granted"));
  CHECK(check_allocation(server({}), {}).empty());
}

TEST_CASE("the default route with the lowest metric names the interface") {
  const TempFolder net;
  CHECK(probe_network(net.path).default_interface.empty());
  const std::string zeros(32, '0');
  const auto route6 = [&](const char* metric, const char* name) {
    return zeros + " 00 " + zeros + " 00 " + zeros + metric + " 0 0 3 " + name + "\n";
  };
  write_file(net.path / "ipv6_route", route6(" 00000001", "lo") + route6(" 00000400", "eno6"));
  CHECK(probe_network(net.path).default_interface == "eno6");
  write_file(net.path / "route",
             "Iface\tDestination\tGateway\tFlags\tRefCnt\tUse\tMetric\tMask\n"
             "docker0\t000011AC\t00000000\t0001\t0\t0\t0\t0000FFFF\n"
             "wlan0\t00000000\t0100A8C0\t0003\t0\t0\t600\t00000000\n"
             "eth1\t00000000\t0100000A\t0003\t0\t0\t100\t00000000\n");
  CHECK(probe_network(net.path).default_interface == "eth1");
}

TEST_CASE("Gloo is steered only where it would offer other nodes a loopback address") {
  const Job cluster{.nodes = 2, .master_addr = "node01"};
  const Network debian{.default_interface = "eth1", .name_is_loopback = true};
  CHECK(interface_variables(cluster, debian, {}) == Variables{{"GLOO_SOCKET_IFNAME", "eth1"}});
  CHECK(interface_variables(cluster, {.default_interface = "eth1"}, {}).empty());
  CHECK(interface_variables(cluster, debian, Environment(Variables{{"GLOO_SOCKET_IFNAME", "ib0"}}))
            .empty());
}

TEST_CASE("a registry call notices another job on its port") {
  RankRegistry registry({.rank = 1, .world_size = 3, .nodes = 2, .master_addr = "node01"});
  CHECK_FALSE(registry.read(registry.entry()));
  CHECK_THAT(registry.waiting(9, "").message, has("9 s at node01:29500 for ranks 0, 2"));
  CHECK(registry.read("2/3 1/3 0/3 "));
  CHECK_THROWS_WITH(registry.read("1/3 0/3 1/3 "), has("a second rank 1/3"));
  CHECK_THROWS_WITH(registry.read("1/3 0/2 "), has("two jobs use that port"));
}

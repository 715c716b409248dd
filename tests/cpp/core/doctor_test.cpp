// Tests the findings and remedies that `doctor` gives for simulated installations.

#include "autotrainer/plan/doctor.h"

#include "catch.h"
#include "fixtures.h"

using namespace autotrainer;

namespace {

struct Patient {
  Machine machine = gpu_machine(80);
  Host host = {.build = {.version = "1.0", .torch = "2.9.0", .cuda = "12"},
               .compiler = "g++",
               .scratch = {.path = "/scratch", .free_bytes = 50 * kGiB}};
  TorchFacts torch = {.version = "2.9.1+cu128", .cuda = "12.8", .nccl = "2.27.5", .gpus = 1};
  PythonFacts python = {.headers = true, .triton = true};

  /// What is not in order.
  std::string faults() const {
    auto findings = diagnose(machine, {}, host, {.torch = torch, .python = python});
    std::erase_if(findings, [](auto& finding) { return finding.severity == Severity::ok; });
    for (const auto& finding : findings) {
      CHECK_FALSE(finding.remedy.empty());
    }
    return to_text(findings);
  }
};

}  // namespace

TEST_CASE_METHOD(Patient, "a driver of an older minor version is healthy") {
  CHECK(faults().empty());
}

TEST_CASE_METHOD(Patient, "a driver of an older major version fails") {
  torch.gpus = 0;
  machine.driver.cuda = 11080;
  CHECK_THAT(faults(), has("[FAIL] driver 550.54 runs CUDA up to 11.8; torch uses 12.8"));
}

TEST_CASE_METHOD(Patient, "a CPU torch beside GPUs fails, as does our CUDA build beside it") {
  torch = {.version = "2.9.1+cpu"};
  machine.gpus.resize(2);
  CHECK_THAT(faults(), has("[FAIL] there is a GPU, but") && has("[FAIL] autotrainer 1.0") &&
                           has("[warn] this torch has no NCCL"));
}

TEST_CASE_METHOD(Patient, "another minor version of torch gets the rebuild command") {
  torch.version = "2.10.0";
  CHECK_THAT(faults(), has("built for torch 2.9.0") && has("pip install --force-reinstall"));
}

TEST_CASE_METHOD(Patient, "each fault of the host is found") {
  machine.shared_memory_bytes = 64 * kMiB;
  host.compiler.clear();
  host.scratch.network_fs = "Lustre";
  host.port_error = "Address already in use";
  machine.gpus.clear();
  CHECK_THAT(faults(), has("64 MiB of shared memory") && has("no C++ compiler") && has("Lustre") &&
                           has("port 29500") && has("CUDA_VISIBLE_DEVICES hides 1 GPU") &&
                           !has("[FAIL]"));
}

TEST_CASE_METHOD(Patient, "torch.compile needs Triton on a GPU") {
  python.triton = false;
  CHECK_THAT(faults(), has("Triton"));
}

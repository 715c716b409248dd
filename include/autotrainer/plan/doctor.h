#pragma once

#include <map>
#include <optional>
#include <string>
#include <vector>

#include "autotrainer/base/build.h"
#include "autotrainer/base/finding.h"
#include "autotrainer/system/host.h"
#include "autotrainer/system/job.h"
#include "autotrainer/system/machine.h"

namespace autotrainer {

struct TorchFacts {
  std::string version = {};
  std::string cuda = {};  ///< "12.8"; empty for a CPU build.
  std::string nccl = {};  ///< Its version; empty without NCCL.
  int gpus = 0;           ///< Those that torch can use.
  std::string load_error = {};
  std::string rebuild = {};  ///< How to rebuild us for this torch, if the front end knows.
};

/// What exists only for a Python program.
struct PythonFacts {
  std::map<std::string, std::string> frameworks = {};  ///< Versions of those installed.
  bool headers = false;                                ///< Whether Python.h is there.
  bool triton = false;
};

/// The software, as a front end found it.
struct Installation {
  std::optional<TorchFacts> torch = {};
  std::optional<PythonFacts> python = {};
};

/// What the operating system and our own build say.
struct Host {
  Build build = {};
  std::string compiler = {};
  Scratch scratch = {};
  std::string port_error = {};
};

/// Every check of `doctor`. A pure function of its arguments.
std::vector<Finding> diagnose(const Machine& machine, const Job& job, const Host& host,
                              const Installation& installation);

/// Whether `build` can be loaded beside `torch`. A failure has the command that rebuilds it.
Finding check_build(const Build& build, const TorchFacts& torch);

Finding check_scratch(const Scratch& scratch);

/// Why torch.compile cannot work here; nothing if it can.
std::optional<Finding> check_compile(const std::string& compiler, const PythonFacts& python,
                                     bool on_gpu);

}  // namespace autotrainer

#pragma once

// Declares the writer of SkyPilot task files, which run a training job in a cloud.

#include <string>

#include "launch/launcher.h"

#pragma GCC visibility push(default)
namespace autotrainer {

/// A cloud job, for which SkyPilot provisions the machines.
struct CloudJob {
  Command command = {};  ///< A script within the working folder or a program, and its arguments.
  std::string name = {};
  std::string cloud = {};  ///< The provider: "aws", "gcp" or "lambda".
  std::string gpus = {};   ///< Each node's GPUs: "A100:8", or "A100" for one.
  int nodes = 1;
  bool spot = false;
  /// The bucket for checkpoints. A spot job without one gets a name derived from `owner`.
  std::string bucket = {};
  std::string owner = {};  ///< Any text that is unique to this user and project.
  /// The source to install autotrainer from: a URL for pip, or a local folder, sdist or wheel.
  std::string source = {};
  std::string python = {};  ///< The Python version, such as "3.11".
};

/// Returns the text of a task file. It reads no file and uses no network.
std::string sky_task(const CloudJob& job);

/// Returns the instructions to show the user for the task file at `path`.
std::string sky_advice(const CloudJob& job, const std::string& path);

}  // namespace autotrainer
#pragma GCC visibility pop

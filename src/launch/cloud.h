#pragma once

#include <string>

#include "launch/launcher.h"

namespace autotrainer {

/// A job for SkyPilot, which provisions it.
struct CloudJob {
  Command command = {};  ///< A script within the working folder or a program, and its arguments.
  std::string name = {};
  std::string cloud = {};  ///< "aws", "gcp" or "lambda".
  std::string gpus = {};   ///< For each node: "A100:8", or "A100" for one.
  int nodes = 1;
  bool spot = false;
  std::string bucket = {};  ///< For checkpoints. A spot job without one gets a name from `owner`.
  std::string owner = {};   ///< Whatever tells this user and project from others.
  /// Where autotrainer is installed from: a URL for pip, or a local folder, sdist or wheel.
  std::string source = {};
  std::string python = {};  ///< "3.11".
};

/// The text of a task file. It reads no file and contacts nothing.
std::string sky_task(const CloudJob& job);

/// What to tell the user about the task file at `path`.
std::string sky_advice(const CloudJob& job, const std::string& path);

}  // namespace autotrainer

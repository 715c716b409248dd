// `launch N PROGRAM [ARGS]`: the launcher, without Python. `launch N` reruns itself as `prepare`
// would on N GPUs, and each rank says who it is.

#include <iostream>

#include "launch/start.h"

// NOLINTNEXTLINE(bugprone-exception-escape): an error fails the test, as it should.
int main(int argc, char** argv) {
  using namespace autotrainer;
  const int ranks = std::stoi(argv[1]);
  if (argc > 2) {
    return run({argv + 2, argv + argc}, {.nproc = ranks}, Log());
  }
  const auto job = detect_job();
  if (should_auto_launch(job, ranks, Environment::current())) {
    std::filesystem::current_path("/");
    relaunch(ranks, Log(false));
  }
  if (job.rank == 1) {
    std::cout << "rank 1 of " << job.world_size << " in " << starting_folder().filename() << '\n';
  }
}

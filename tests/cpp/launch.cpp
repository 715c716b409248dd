// `launch N PROGRAM [ARGS]`: the launcher, without Python.

#include "autotrainer/plan/launch.h"

// NOLINTNEXTLINE(bugprone-exception-escape): an error fails the test, as it should.
int main(int argc, char** argv) {
  return autotrainer::run({argv + 2, argv + argc}, {.nproc = std::stoi(argv[1])},
                          autotrainer::Log());
}

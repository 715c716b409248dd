// The entry point of the C++ test programs, which runs Catch2.

#define CATCH_CONFIG_RUNNER
#include "catch.h"

// NOLINTNEXTLINE(bugprone-exception-escape): Catch2 handles what tests throw.
int main(int argc, char** argv) { return Catch::Session().run(argc, argv); }

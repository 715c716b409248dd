#pragma once

// Includes the Catch2 that CMake has found: version 2 on Debian 12, and 3 on newer systems. A
// machine may have the headers of both.
#if CATCH2_MAJOR >= 3
#include <catch2/catch_all.hpp>
using Catch::Approx;
#else
#include <catch2/catch.hpp>
#endif

#include <string>

inline auto has(const std::string& part) {
#if CATCH2_MAJOR >= 3
  return Catch::Matchers::ContainsSubstring(part);
#else
  return Catch::Matchers::Contains(part);
#endif
}

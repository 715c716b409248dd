#pragma once

// The fmt that spdlog was built with. For the core only: torch's headers bring another version.
#include <spdlog/fmt/fmt.h>

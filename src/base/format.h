#pragma once

// Includes the version of fmt that spdlog was built with. Only code that does not use torch may
// include this file, since torch's headers bring another version.
#include <spdlog/fmt/fmt.h>

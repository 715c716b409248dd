#pragma once

// The progress bar of the epoch loop.

#include <unistd.h>

#include <algorithm>
#include <cstdio>
#include <string>

#include "autotrainer/base/log.h"
#include "base/format.h"

namespace autotrainer {

/// One line of a terminal, drawn over and over. Anywhere else it writes nothing.
class ProgressBar {
 public:
  explicit ProgressBar(bool wanted) {
    if (wanted && ::isatty(STDERR_FILENO) == 1) {
      Log(true, [&](auto, auto&) { shown_ = true; }).info("");  // If the log level lets it.
    }
  }
  ProgressBar(const ProgressBar&) = delete;
  ProgressBar& operator=(const ProgressBar&) = delete;
  ~ProgressBar() { clear(); }

  void show(const std::string& label, double share, double seconds_left) const {
    constexpr int kWidth = 24;
    if (shown_) {
      const auto filled = static_cast<std::size_t>(std::clamp(share, 0.0, 1.0) * kWidth);
      fmt::print(stderr, "\r[autotrainer] {} [{:<{}}] {:3.0f}%, {:.0f} s left\x1b[K", label,
                 std::string(filled, '#'), kWidth, 100 * share, seconds_left);
    }
  }

  void clear() const noexcept {
    if (shown_) {
      std::fputs("\r\x1b[K", stderr);
    }
  }

 private:
  bool shown_ = false;
};

}  // namespace autotrainer

#pragma once

// Declares the logger through which the library prints its messages.

#include <cstdint>
#include <functional>
#include <string>

#include "autotrainer/base/finding.h"

#pragma GCC visibility push(default)
namespace autotrainer {

enum class LogLevel : std::uint8_t { debug, info, warning, error, off };

/// A logger that starts each message with `[autotrainer] ` and obeys AUTOTRAINER_LOG_LEVEL.
class Log {
 public:
  using Sink = std::function<void(LogLevel, const std::string&)>;

  /// Makes a logger, which passes only warnings and errors unless `verbose`. Without a sink, those
  /// go to standard error and the rest to standard output.
  explicit Log(bool verbose = true, Sink sink = {});

  void debug(const std::string& message) const { write(LogLevel::debug, message); }
  void info(const std::string& message) const { write(LogLevel::info, message); }
  void warn(const std::string& message) const { write(LogLevel::warning, "warning: " + message); }
  void error(const std::string& message) const { write(LogLevel::error, message); }
  void tell(const Finding& finding) const;

 private:
  void write(LogLevel level, const std::string& message) const;

  LogLevel least_;
  Sink sink_;
};

/// Returns a logger that is silent except on rank 0, for messages that all ranks would repeat.
Log log_of_rank(int rank, bool verbose, Log::Sink sink = {});

}  // namespace autotrainer
#pragma GCC visibility pop

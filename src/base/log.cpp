// Filters log messages by level, and writes them to the console or to the caller's sink.

#include "autotrainer/base/log.h"

#include <spdlog/logger.h>
#include <spdlog/sinks/stdout_sinks.h>

#include <algorithm>
#include <array>
#include <utility>

#include "autotrainer/base/environment.h"
#include "base/errors.h"
#include "base/text.h"

namespace autotrainer {
namespace {

LogLevel configured_level() {
  constexpr std::array<std::string_view, 5> kNames = {"debug", "info", "warning", "error", "off"};
  const auto name = Environment::current().text("AUTOTRAINER_LOG_LEVEL", "info");
  if (lowercase(name) == "warn") {
    return LogLevel::warning;
  }
  return static_cast<LogLevel>(choose("AUTOTRAINER_LOG_LEVEL", name, kNames));
}

// The logger is not registered with spdlog, so a program's own loggers and settings are left alone.
template <typename Stream>
spdlog::logger bare_logger() {
  spdlog::logger logger("autotrainer", std::make_shared<Stream>());
  logger.set_pattern("%v");
  return logger;
}

void write_to_console(LogLevel level, const std::string& line) {
  static auto out = bare_logger<spdlog::sinks::stdout_sink_mt>();
  static auto err = bare_logger<spdlog::sinks::stderr_sink_mt>();
  (level >= LogLevel::warning ? err : out).info(line);
}

}  // namespace

Log::Log(bool verbose, Sink sink)
    : least_(std::max(configured_level(), verbose ? LogLevel::debug : LogLevel::warning)),
      sink_(sink ? std::move(sink) : write_to_console) {}

void Log::tell(const Finding& finding) const {
  finding.severity == Severity::ok ? info(finding.text()) : warn(finding.text());
}

void Log::write(LogLevel level, const std::string& message) const {
  if (level >= least_) {
    sink_(level, "[autotrainer] " + message);
  }
}

Log log_of_rank(int rank, bool verbose, Log::Sink sink) {
  return rank == 0 ? Log(verbose, std::move(sink)) : Log(false, [](auto, const auto&) {});
}

}  // namespace autotrainer

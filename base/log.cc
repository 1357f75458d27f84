#include "base/log.h"

#include <spdlog/logger.h>
#include <spdlog/sinks/stdout_sinks.h>
#include <spdlog/sinks/syslog_sink.h>

#include <atomic>
#include <cstdlib>

#include "absl/strings/escaping.h"
#include "base/check.h"
#include "base/simulator.h"

namespace redfs {
namespace {

std::atomic<bool> use_syslog = false;

// The loggers are never destroyed, so that threads can log while the process exits.
spdlog::logger& Logger() {
  if (use_syslog) {
    static auto* const system_log = new spdlog::logger(
        "", std::make_shared<spdlog::sinks::syslog_sink_mt>("redfs", LOG_PID, LOG_DAEMON, false));
    return *system_log;
  }
  static auto* const standard_error =
      new spdlog::logger("", std::make_shared<spdlog::sinks::stderr_sink_mt>());
  return *standard_error;
}

spdlog::level::level_enum ToSpdlog(LogLevel level) {
  if (level == LogLevel::kInfo) return spdlog::level::info;
  return level == LogLevel::kWarning ? spdlog::level::warn : spdlog::level::err;
}

}  // namespace

void LogToSyslog() { use_syslog = true; }

bool LogLimiter::Allow() {
  const auto now = std::chrono::steady_clock::now();
  if (now < next_) return false;
  next_ = now + std::chrono::seconds(1);
  return true;
}

void LogLine(LogLevel level, std::string_view text) {
  const std::string line = absl::Utf8SafeCEscape({text.data(), text.size()});
  if (Simulator::current != nullptr) return Simulator::current->Log(line);
  Logger().log(ToSpdlog(level), spdlog::string_view_t(line));
}

void CheckFailed(const char* condition, const char* file, int line) {
  Simulator::current = nullptr;
  LogError("{}:{}: broken invariant: {}", file, line, condition);
  std::abort();
}

}  // namespace redfs

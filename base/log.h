// Logging. Thread-safe. Control characters are escaped, so a file name cannot forge a line.
#pragma once

#include <fmt/core.h>

#include <chrono>
#include <cstdint>
#include <string_view>
#include <utility>

namespace redfs {

enum class LogLevel : uint8_t { kInfo, kWarning, kError };

// Lines go to standard error until this sends them to the system log.
void LogToSyslog();

void LogLine(LogLevel level, std::string_view text);

// Keeps a fault that recurs from flooding the log. Belongs to one thread.
class LogLimiter {
 public:
  // True at most once a second.
  bool Allow();

 private:
  std::chrono::steady_clock::time_point next_;
};

template <typename... Args>
void LogInfo(fmt::format_string<Args...> format, Args&&... args) {
  LogLine(LogLevel::kInfo, fmt::format(format, std::forward<Args>(args)...));
}

template <typename... Args>
void LogWarning(fmt::format_string<Args...> format, Args&&... args) {
  LogLine(LogLevel::kWarning, fmt::format(format, std::forward<Args>(args)...));
}

template <typename... Args>
void LogError(fmt::format_string<Args...> format, Args&&... args) {
  LogLine(LogLevel::kError, fmt::format(format, std::forward<Args>(args)...));
}

}  // namespace redfs

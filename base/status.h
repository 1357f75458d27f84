// absl::Status, the errno that it may carry, and macros that pass errors up.
#pragma once

#include <fmt/core.h>

#include <cerrno>
#include <string_view>
#include <utility>

#include "absl/status/status.h"
#include "absl/status/statusor.h"

namespace redfs {

// An error that reaches programs as exactly `error_number`, even across a call to a server.
// Its message is "context: strerror text", or only the text. Its code is never Unavailable,
// which is kept for "the peer could not be reached; try again".
absl::Status ErrnoError(int error_number, std::string_view context = {});

// `status`, which is an error, with `error_number` attached.
absl::Status WithErrno(absl::Status status, int error_number);

// What a program should see: 0 for OK, the attached errno if there is one, else EIO.
int ErrnoOf(const absl::Status& status);

// `status` with "context: " before its message. OK stays OK.
absl::Status Annotate(const absl::Status& status, std::string_view context);

}  // namespace redfs

// Formats as the message alone.
template <>
struct fmt::formatter<absl::Status> {
  // NOLINTBEGIN(readability-identifier-naming): fmt's names.
  static constexpr auto parse(fmt::format_parse_context& context) { return context.begin(); }
  static auto format(const absl::Status& status, fmt::format_context& context) {
    const auto text = status.ok() ? absl::string_view("OK") : status.message();
    return fmt::format_to(context.out(), "{}", std::string_view(text.data(), text.size()));
  }
  // NOLINTEND(readability-identifier-naming)
};

// NOLINTBEGIN(bugprone-macro-parentheses): the arguments are keywords and declarations.
#define REDFS_JOIN_TOKENS(a, b) a##b
#define REDFS_JOIN(a, b) REDFS_JOIN_TOKENS(a, b)

#define REDFS_LEAVE_IF_ERROR(leave, ...)        \
  do {                                          \
    absl::Status redfs_status = (__VA_ARGS__);  \
    if (!redfs_status.ok()) leave redfs_status; \
  } while (false)

#define REDFS_ASSIGN_OR_LEAVE(leave, result, target, ...) \
  auto result = (__VA_ARGS__);                            \
  if (!result.ok()) leave std::move(result).status();     \
  target = *std::move(result)
// NOLINTEND(bugprone-macro-parentheses)

#define RETURN_IF_ERROR(...) REDFS_LEAVE_IF_ERROR(return, __VA_ARGS__)
#define CO_RETURN_IF_ERROR(...) REDFS_LEAVE_IF_ERROR(co_return, __VA_ARGS__)
#define ASSIGN_OR_RETURN(target, ...) \
  REDFS_ASSIGN_OR_LEAVE(return, REDFS_JOIN(redfs_result_, __LINE__), target, __VA_ARGS__)
#define CO_ASSIGN_OR_RETURN(target, ...) \
  REDFS_ASSIGN_OR_LEAVE(co_return, REDFS_JOIN(redfs_result_, __LINE__), target, __VA_ARGS__)

#include "base/status.h"

#include <string>
#include <system_error>

#include "absl/strings/cord.h"
#include "absl/strings/numbers.h"

namespace redfs {
namespace {

constexpr absl::string_view kErrnoPayload = "errno";

}  // namespace

absl::Status ErrnoError(int error_number, std::string_view context) {
  absl::StatusCode code = absl::ErrnoToStatusCode(error_number);
  if (code == absl::StatusCode::kUnavailable || code == absl::StatusCode::kOk) {
    code = absl::StatusCode::kAborted;
  }
  const std::string text = std::generic_category().message(error_number);
  return WithErrno({code, context.empty() ? text : fmt::format("{}: {}", context, text)},
                   error_number);
}

absl::Status WithErrno(absl::Status status, int error_number) {
  const std::string number = std::to_string(error_number);
  status.SetPayload(kErrnoPayload, absl::Cord(number));
  return status;
}

int ErrnoOf(const absl::Status& status) {
  if (status.ok()) return 0;
  const auto payload = status.GetPayload(kErrnoPayload);
  int error_number = 0;
  const bool found = payload && absl::SimpleAtoi(std::string(*payload), &error_number);
  return found && error_number > 0 ? error_number : EIO;
}

absl::Status Annotate(const absl::Status& status, std::string_view context) {
  if (status.ok()) return status;
  return WithErrno({status.code(), fmt::format("{}: {}", context, status)}, ErrnoOf(status));
}

}  // namespace redfs

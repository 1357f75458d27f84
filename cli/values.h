// Sizes, durations and counts as people type them, in flags, mount options and files alike.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>

#include "base/status.h"
#include "base/units.h"

namespace redfs {

// "4096", "64G", "64GiB", "1.5 tb". Every unit is a power of 1024.
absl::StatusOr<uint64_t> ParseSize(std::string_view text, uint64_t minimum = 0);

// "30", "0.5", "500ms", "10 min". Seconds unless there is a unit; from 1 ms to a year.
absl::StatusOr<Duration> ParseDuration(std::string_view text);

// The same for something that recurs, or zero for "off", "never", "false" or "0".
absl::StatusOr<Duration> ParsePeriod(std::string_view text);

absl::StatusOr<uint32_t> ParseCount(std::string_view text, uint32_t minimum, uint32_t maximum);

// For people, and rounded: "512 B", "64 GiB", "1.5 TiB".
std::string FormatSize(uint64_t bytes);

// "1 shard", "2 shards".
std::string Counted(uint64_t count, std::string_view noun);

// `word` as a shell would need it, for the commands that messages suggest.
std::string ShellQuote(std::string_view word);

bool IsUtf8(std::string_view bytes);

// Keeps printable UTF-8. A backslash is doubled, and every other byte becomes \xHH, so the result
// cannot drive a terminal or forge a line, and `printf %b` gives the bytes back.
std::string Printable(std::string_view bytes);

// Without the white space around it.
std::string Trimmed(std::string_view text);

// Trimmed, and in lower case with "_" for "-": how names are compared.
std::string NormalizeName(std::string_view name);

template <typename... Args>
absl::Status BadInput(fmt::format_string<Args...> format, Args&&... args) {
  return absl::InvalidArgumentError(fmt::format(format, std::forward<Args>(args)...));
}

}  // namespace redfs

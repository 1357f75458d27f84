#include "cli/values.h"

#include <algorithm>
#include <array>
#include <bit>
#include <charconv>
#include <cmath>
#include <map>
#include <optional>

#include "absl/strings/ascii.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_replace.h"

namespace redfs {
namespace {

constexpr std::string_view kSizePrefixes = "kmgtp";
constexpr uint64_t kMaxSizeBytes = uint64_t{1} << 53;  // Up to here a double is exact.

struct Quantity {
  double number = 0;
  std::string unit;
};

std::optional<Quantity> SplitQuantity(std::string_view text) {
  const std::string word = NormalizeName(text);
  if (word.empty() || !(absl::ascii_isdigit(word[0]) || word[0] == '.')) return std::nullopt;
  const char* end = word.data() + word.size();
  double number = 0;
  const auto parsed = std::from_chars(word.data(), end, number, std::chars_format::fixed);
  if (parsed.ec != std::errc()) return std::nullopt;
  return Quantity{number, NormalizeName({parsed.ptr, end})};
}

std::optional<double> BytesPerUnit(std::string_view unit) {
  if (unit.empty() || unit == "b") return 1;
  const size_t power = kSizePrefixes.find(unit[0]);
  const std::string_view rest = unit.substr(1);
  const bool known = rest.empty() || rest == "b" || rest == "i" || rest == "ib";
  if (power == std::string_view::npos || !known) return std::nullopt;
  return std::pow(1024, power + 1);
}

struct Character {
  char32_t code = 0;
  size_t bytes = 0;  // 0 if they are not UTF-8.
};

// REQUIRES: `text` is not empty.
Character FirstOf(std::string_view text) {
  constexpr std::array<char32_t, 5> kLowest = {0, 0, 0x80, 0x800, 0x10000};  // By length.
  const auto lead = static_cast<uint8_t>(text.front());
  const size_t bytes = std::countl_one(lead);
  if (bytes == 0) return {lead, 1};
  if (bytes == 1 || bytes > 4 || bytes > text.size()) return {};
  char32_t code = lead & (0x7f >> bytes);
  for (const char byte : text.substr(1, bytes - 1)) {
    if ((byte & 0xc0) != 0x80) return {};
    code = code << 6 | (byte & 0x3f);
  }
  const bool surrogate = code >= 0xd800 && code <= 0xdfff;
  return code < kLowest[bytes] || code > 0x10ffff || surrogate ? Character{}
                                                               : Character{code, bytes};
}

// Control characters, line separators, and the marks that reorder a line.
bool Steers(char32_t code) {
  return code < 0x20 || (code >= 0x7f && code < 0xa0) || (code >= 0x2028 && code <= 0x202e) ||
         (code >= 0x2066 && code <= 0x2069);
}

}  // namespace

absl::StatusOr<uint64_t> ParseSize(std::string_view text, uint64_t minimum) {
  const auto quantity = SplitQuantity(text);
  const auto scale = quantity ? BytesPerUnit(quantity->unit) : std::nullopt;
  if (!scale || (*scale == 1 && quantity->number != std::floor(quantity->number))) {
    return BadInput("'{}' is not a size; write one like 512M, 64G or 1.5T", text);
  }
  const double bytes = quantity->number * *scale;
  if (bytes > kMaxSizeBytes) {
    return BadInput("'{}' is too large; the most is {}", text, FormatSize(kMaxSizeBytes));
  }
  if (bytes < minimum) {
    return BadInput("'{}' is too small; the least is {}{}", text, FormatSize(minimum),
                    quantity->unit.empty() ? " (a number without a unit counts bytes)" : "");
  }
  return static_cast<uint64_t>(bytes);
}

absl::StatusOr<Duration> ParseDuration(std::string_view text) {
  static const std::map<std::string, double> kSecondsPerUnit = {
      {"ms", 0.001},   {"", 1},      {"s", 1},       {"sec", 1},      {"second", 1}, {"seconds", 1},
      {"m", 60},       {"min", 60},  {"minute", 60}, {"minutes", 60}, {"h", 3600},   {"hour", 3600},
      {"hours", 3600}, {"d", 86400}, {"day", 86400}, {"days", 86400}};
  const auto quantity = SplitQuantity(text);
  if (!quantity || !kSecondsPerUnit.contains(quantity->unit)) {
    return BadInput("'{}' is not a duration; write one like 30 (seconds), 500ms, 10min or 2h",
                    text);
  }
  const std::chrono::duration<double> time(quantity->number * kSecondsPerUnit.at(quantity->unit));
  if (time < std::chrono::milliseconds(1) || time > std::chrono::days(365)) {
    return BadInput("'{}' is out of range; a duration is from 1ms to 365d", text);
  }
  return std::chrono::round<Duration>(time);
}

absl::StatusOr<Duration> ParsePeriod(std::string_view text) {
  const std::string word = NormalizeName(text);
  if (word == "off" || word == "never" || word == "false" || word == "0") return Duration::zero();
  return ParseDuration(text);
}

absl::StatusOr<uint32_t> ParseCount(std::string_view text, uint32_t minimum, uint32_t maximum) {
  uint32_t count = 0;
  if (!absl::SimpleAtoi(std::string(text), &count) || count < minimum || count > maximum) {
    return BadInput("'{}' is not a whole number from {} to {}", text, minimum, maximum);
  }
  return count;
}

std::string FormatSize(uint64_t bytes) {
  static constexpr std::array kUnits = {"B", "KiB", "MiB", "GiB", "TiB", "PiB", "EiB"};
  double number = bytes;
  size_t unit = 0;
  for (; number >= 1024; ++unit) number /= 1024;
  return fmt::format("{:g} {}", std::round(number * 10) / 10, kUnits[unit]);
}

std::string Counted(uint64_t count, std::string_view noun) {
  return fmt::format("{} {}{}", count, noun, count == 1 ? "" : "s");
}

std::string ShellQuote(std::string_view word) {
  const auto is_plain = [](char c) {
    return absl::ascii_isalnum(c) || std::string_view("/._-+,:@").find(c) != std::string_view::npos;
  };
  if (!word.empty() && std::ranges::all_of(word, is_plain)) return std::string(word);
  return fmt::format("'{}'", absl::StrReplaceAll(std::string(word), {{"'", R"('\'')"}}));
}

bool IsUtf8(std::string_view bytes) {
  while (!bytes.empty()) {
    const size_t size = FirstOf(bytes).bytes;
    if (size == 0) return false;
    bytes.remove_prefix(size);
  }
  return true;
}

std::string Printable(std::string_view bytes) {
  std::string text;
  while (!bytes.empty()) {
    const Character next = FirstOf(bytes);
    if (next.bytes == 0 || Steers(next.code)) {
      text += fmt::format("\\x{:02x}", static_cast<uint8_t>(bytes.front()));
      bytes.remove_prefix(1);
      continue;
    }
    if (next.code == '\\') text += '\\';
    text += bytes.substr(0, next.bytes);
    bytes.remove_prefix(next.bytes);
  }
  return text;
}

std::string Trimmed(std::string_view text) {
  return std::string(absl::StripAsciiWhitespace({text.data(), text.size()}));
}

std::string NormalizeName(std::string_view name) {
  std::string result = Trimmed(name);
  absl::AsciiStrToLower(&result);
  std::ranges::replace(result, '-', '_');
  return result;
}

}  // namespace redfs

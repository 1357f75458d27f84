#include "tests/fuzz/input.h"

#include <google/protobuf/io/coded_stream.h>

#include <array>
#include <optional>

namespace redfs::fuzz {
namespace {

constexpr int kMaxDepth = 4;
constexpr uint32_t kVarint = 0;
constexpr uint32_t kFixed64 = 1;
constexpr uint32_t kBytes = 2;

std::string Varint(uint64_t value) {
  std::string bytes;
  for (; value >= 0x80; value >>= 7) bytes += static_cast<char>(value | 0x80);
  return bytes + static_cast<char>(value);
}

struct Field {
  std::string Serialize() const {
    const std::string tag = Varint(id << 3 | type);
    if (type == kVarint) return tag + Varint(number);
    if (type == kBytes) return tag + Varint(bytes.size()) + bytes;
    return tag + std::string(reinterpret_cast<const char*>(&number), sizeof number);
  }

  uint32_t id = 0;
  uint32_t type = 0;
  uint64_t number = 0;
  std::string bytes;
};

std::optional<std::vector<Field>> Parse(const std::string& message) {
  google::protobuf::io::CodedInputStream stream(reinterpret_cast<const uint8_t*>(message.data()),
                                                static_cast<int>(message.size()));
  std::vector<Field> fields;
  while (!stream.ExpectAtEnd()) {
    const uint32_t tag = stream.ReadTag();
    Field field{.id = tag >> 3, .type = tag & 7};
    int size = 0;
    const bool read = (field.type == kVarint && stream.ReadVarint64(&field.number)) ||
                      (field.type == kFixed64 && stream.ReadLittleEndian64(&field.number)) ||
                      (field.type == kBytes && stream.ReadVarintSizeAsInt(&size) &&
                       stream.ReadString(&field.bytes, size));
    if (!read || field.id == 0) return std::nullopt;
    fields.push_back(std::move(field));
  }
  return fields;
}

}  // namespace

uint8_t Input::Byte() {
  if (bytes_.empty()) return 0;
  const uint8_t byte = bytes_.front();
  bytes_ = bytes_.subspan(1);
  return byte;
}

uint64_t Input::Number() {
  const uint8_t choice = Byte();
  if (choice < 64) return choice % 16;
  if (choice < 128) return known_[choice % known_.size()];
  if (choice < 144) return UINT64_MAX - choice % 16;
  if (choice < 160) return uint64_t{Byte()} * 4096;
  if (choice < 240) return (uint64_t{1} << (Byte() % 64)) + choice % 3 - 1;
  uint64_t number = 0;
  for (int i = 0; i <= choice % 8; ++i) number = number << 8 | Byte();
  return number;
}

std::string Input::Text() {
  constexpr auto kWords = std::to_array<const char*>(
      {"", "a", "b", ".", "..", "a/b", "user.a", "system.posix_acl_access",
       "system.posix_acl_default", "node0", "node1", "127.0.0.1:1"});
  const uint8_t choice = Byte();
  if (choice < 128) return kWords[choice % kWords.size()];
  if (choice < 144) return std::string(Number() % 70'000, 'x');
  std::string text;
  for (int count = choice % 32; count > 0; --count) {  // Or a packed list of numbers.
    text += choice < 192 ? Varint(Number()) : std::string(1, static_cast<char>(Byte()));
  }
  return text;
}

std::string Input::NewField(int depth) {
  const uint8_t choice = Byte();
  Field field{.id = 1U + choice % 16};
  if (choice >= 128) {
    field.type = kBytes;
    field.bytes = choice >= 192 && depth < kMaxDepth ? Mutate("", depth + 1) : Text();
    return field.Serialize();
  }
  // A parser skips the one whose type is wrong.
  field.number = Number();
  return field.Serialize() + Field{field.id, kFixed64, field.number}.Serialize();
}

std::string Input::Mutate(const std::string& message, int depth) {
  std::optional<std::vector<Field>> fields = Parse(message);
  if (!fields || depth > kMaxDepth) return Text();
  std::string result;
  for (Field& field : *fields) {
    const uint8_t choice = Byte();
    if (choice >= 248) continue;
    if (choice >= 240) result += field.Serialize();
    if (field.type != kBytes) {
      if (choice >= 208) field.number = Number();
    } else if (choice >= 224) {
      field.bytes = Text();
    } else if (choice >= 128) {
      field.bytes = Mutate(field.bytes, depth + 1);
    }
    result += field.Serialize();
  }
  while (Byte() >= (fields->empty() ? 64 : 192)) result += NewField(depth);
  return result;
}

}  // namespace redfs::fuzz

// Turns a fuzzer's bytes into choices, and into protobuf messages that get past the first checks.
#pragma once

#include <cstdint>
#include <span>
#include <string>
#include <vector>

namespace redfs::fuzz {

// Once the bytes have run out every choice is 0, which leaves a message as it is.
class Input {
 public:
  // `known` are numbers that mean something to the server, such as ids.
  Input(std::span<const uint8_t> bytes, std::vector<uint64_t> known)
      : bytes_(bytes), known_(std::move(known)) {}

  bool empty() const { return bytes_.empty(); }

  uint8_t Byte();
  uint64_t Number();
  std::string Text();

  // Changes, drops, repeats and adds fields, at any depth.
  std::string Mutate(const std::string& message, int depth = 0);

 private:
  std::string NewField(int depth);

  std::span<const uint8_t> bytes_;
  std::vector<uint64_t> known_;
};

}  // namespace redfs::fuzz

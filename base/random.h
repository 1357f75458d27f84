// Unpredictable values, for ids and keys.
#pragma once

#include <cstdint>
#include <span>

namespace redfs {

// REQUIRES: at most 256 bytes.
void FillRandom(std::span<char> bytes);

// Never zero, so that zero can stand for "none".
uint64_t RandomId();

}  // namespace redfs

// Unpredictable values, for ids and keys.
#pragma once

#include <cstdint>
#include <span>

namespace redfs {

void FillRandom(std::span<char> bytes);

// Never zero, so that zero can stand for "none".
uint64_t RandomId();

}  // namespace redfs

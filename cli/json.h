// JSON output. toml++ has a tree of values and a JSON writer, which saves a second library.
#pragma once

#include <toml++/toml.h>

#include <cstdint>
#include <iostream>

namespace redfs {

using JsonObject = toml::table;
using JsonArray = toml::array;

// The tree's only integers are signed.
constexpr int64_t JsonInteger(uint64_t value) { return static_cast<int64_t>(value); }

inline void PrintJson(const JsonObject& object) {
  std::cout << toml::json_formatter(object) << '\n';
}

}  // namespace redfs

// The loads of `scripts/benchmark --only engine`. Each returns its figures by name.
#pragma once

#include <cstdint>
#include <map>
#include <string>
#include <vector>

#include "base/status.h"
#include "base/task.h"
#include "base/units.h"
#include "proto/ids.h"

namespace redfs::store::load {

using Figures = std::map<std::string, double>;

// The command line: an empty folder to work in, and NAME=NUMBER pairs.
struct Settings {
  uint64_t operator[](const std::string& name) const { return numbers.at(name); }
  Duration time() const { return std::chrono::milliseconds((*this)["ms"]); }

  std::string folder;
  std::map<std::string, uint64_t> numbers;
};

// Rounds of `count` appends of `bytes` to new shards, `together` or one at a time, for `ms`, with
// `deferred_limit`.
Task<absl::StatusOr<Figures>> Appends(Settings settings);

// `depth` callers that read `bytes` at random, or `write` them, for `ms`, over TCP to a node with
// two devices that is `split` or not.
Task<absl::StatusOr<Figures>> Calls(Settings settings);

// Makes a node with `shards` shards, whose bytes are left out.
Task<absl::StatusOr<Figures>> Fill(Settings settings);
// Starts that node, and reads from `reads` of its shards.
Task<absl::StatusOr<Figures>> Start(Settings settings);

// Deletes and writes shards on an imaginary device that is kept `percent` full.
Task<absl::StatusOr<Figures>> Churn(Settings settings);

inline double Seconds(Duration time) { return std::chrono::duration<double>(time).count(); }

// The checksums of whole pages that start at `first_page` of a shard.
std::vector<uint32_t> ChecksumsOf(ShardId shard, uint64_t first_page, std::string_view pages);

}  // namespace redfs::store::load

// The parts of the metadata server that its background jobs work with.
#pragma once

#include "server/meta/delegations.h"
#include "server/meta/node_table.h"
#include "server/meta/upkeep_gate.h"
#include "server/meta/upkeep_writers.h"

namespace redfs::meta {

// When the server stops, the gate and every connection are closed before the jobs are joined.
struct UpkeepContext {
  Stores& stores;
  NodeTable& nodes;
  UpkeepGate& gate;
  UpkeepWriters& writers;
  Sessions& sessions;
  Grants& grants;
  Delegations& delegations;
  DeadShards& dead_shards;
};

}  // namespace redfs::meta

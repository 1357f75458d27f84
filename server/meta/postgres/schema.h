// The two tables in each database, and all the SQL that touches them. See docs/formats.md.
#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "server/meta/kv_store.h"
#include "server/meta/postgres/link.h"

namespace redfs::meta::postgres {

// The one row that says what a database is, and who may write to it.
struct Head {
  uint64_t cluster = 0;
  uint64_t identity = 0;
  bool holds_names = false;
  std::vector<uint64_t> file_databases;  // Their identities, in the database of the names.

  uint64_t term = 0;
  uint64_t served_term = 0;  // The last term that every database is known to have had.
  uint64_t sequence = 0;     // Of the last batch of writes. It runs on through the terms.
  uint64_t holder = 0;       // The server whose term it is; 0 if it has let go.
  uint64_t beat = 0;         // Differs after each sign of life from the holder.
  Duration lease{};
};

// Empty if the database has no tables of ours. Refuses a newer format, and a server whose commits
// are not durable.
Task<absl::StatusOr<std::optional<Head>>> Inspect(Link& link, const Target& target, Duration limit);

// Makes the tables, unless they exist.
Task<absl::Status> CreateTables(Link& link, Head head, Duration limit);

// Begins `term` if the head is still as `seen`, and then returns the sequence number.
Task<absl::StatusOr<std::optional<uint64_t>>> Claim(Link& link, Head seen, uint64_t term,
                                                    uint64_t holder, Duration lease);
Task<absl::Status> Release(Link& link, uint64_t term, Duration limit);

// Tells the holder that calls are reaching a standby.
Task<absl::Status> Knock(Link& link, Duration limit);

// A database as one term knows it.
struct Position {
  uint64_t identity = 0;
  uint64_t term = 0;
  uint64_t sequence = 0;
};

using Writes = std::map<std::string, std::optional<std::string>>;  // No value: a deletion.

struct Receipt {
  bool applied = false;
  uint64_t knocks = 0;
  bool fsync = false;
};

// Applies the batch that leads to `after`, if the database is in that term and has exactly the
// batches before it, or this one too. So it is safe to repeat, and a late copy does nothing.
Task<absl::StatusOr<Receipt>> Apply(Link& link, Position after, uint64_t beat, const Writes& writes,
                                    Duration limit);

// Reading. Keys and ranges give rows of a key and a value.
Statement SelectKeys(const std::vector<std::string_view>& keys);
Statement SelectRange(const KeyRange& range, size_t limit);
Statement SelectPosition(uint64_t identity);
Position PositionOf(const Rows& rows);

// How many copies a commit has when it returns, as a phrase for an operator.
Statement SelectReplication();
std::string DescribeReplication(const Rows& rows, const Target& target);

}  // namespace redfs::meta::postgres

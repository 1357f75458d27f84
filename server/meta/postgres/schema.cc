#include "server/meta/postgres/schema.h"

#include <algorithm>

#include "absl/strings/numbers.h"
#include "absl/strings/str_join.h"
#include "absl/strings/str_split.h"

namespace redfs::meta::postgres {
namespace {

using std::chrono::milliseconds;

constexpr uint64_t kFormat = 1;

// Servers that start together take turns at making the tables.
constexpr const char* kLockSchema = "SELECT pg_advisory_xact_lock(x'7265646673'::bigint)";

// The key leads to the one live row past the dead ones that a long snapshot has left.
constexpr const char* kCreateHead = R"(
  CREATE TABLE IF NOT EXISTS redfs_head (
    format bigint NOT NULL,
    cluster bigint NOT NULL,
    identity bigint PRIMARY KEY,
    holds_names boolean NOT NULL,
    file_databases text NOT NULL,
    term bigint NOT NULL DEFAULT 0,
    served_term bigint NOT NULL DEFAULT 0,
    sequence bigint NOT NULL DEFAULT 0,
    holder bigint NOT NULL DEFAULT 0,
    beat bigint NOT NULL DEFAULT 0,
    lease_ms bigint NOT NULL DEFAULT 0,
    knocks bigint NOT NULL DEFAULT 0))";

constexpr const char* kCreateRecords = R"(
  CREATE TABLE IF NOT EXISTS redfs_records (key bytea PRIMARY KEY, value bytea NOT NULL)
  WITH (fillfactor = 90, autovacuum_vacuum_scale_factor = 0.02))";

constexpr const char* kInsertHead = R"(
  INSERT INTO redfs_head (format, cluster, identity, holds_names, file_databases)
  SELECT $1::bigint, $2::bigint, $3::bigint, $4::bigint = 1, $5::text
  WHERE NOT EXISTS (SELECT FROM redfs_head))";

constexpr const char* kSelectServer =
    "SELECT to_regclass('redfs_head') IS NOT NULL, current_setting('fsync')::boolean";

constexpr const char* kSelectFormat = "SELECT format FROM redfs_head";

constexpr const char* kSelectHead = R"(
  SELECT cluster, identity, file_databases, term, served_term, sequence, holder, beat, lease_ms,
         holds_names
  FROM redfs_head)";

constexpr const char* kClaim = R"(
  UPDATE redfs_head SET term = $4, holder = $5, lease_ms = $6, beat = 0
  WHERE identity = $1 AND term = $2 AND beat = $3 RETURNING sequence)";

constexpr const char* kApply = R"(
  WITH head AS (
    UPDATE redfs_head SET sequence = $3, beat = $4, served_term = term
    WHERE identity = $1 AND term = $2 AND sequence IN ($3::bigint - 1, $3) AND beat < $4
    RETURNING knocks
  ), deleted AS (
    DELETE FROM redfs_records WHERE key = ANY ($5::bytea[]) AND EXISTS (SELECT FROM head)
  ), put AS (
    INSERT INTO redfs_records SELECT unnest($6::bytea[]), unnest($7::bytea[])
    WHERE EXISTS (SELECT FROM head) ON CONFLICT (key) DO UPDATE SET value = excluded.value
  )
  SELECT knocks, current_setting('fsync')::boolean FROM head)";

// The setting is "[FIRST | ANY] n (names)", or only names. Any role may count the standbys.
constexpr const char* kSelectReplication = R"(
  SELECT CASE WHEN names = '' THEN 0 ELSE coalesce(
           substring(names FROM '(?i)^(?:first|any)?\s*(\d+)\s*\(')::bigint, 1) END,
         (SELECT count(*) FROM pg_stat_replication)
  FROM btrim(current_setting('synchronous_standby_names')) AS names)";

std::string Standbys(uint64_t count, std::string_view kind) {
  return fmt::format("{} {} standby{}", count, kind, count == 1 ? "" : "s");
}

}  // namespace

Task<absl::StatusOr<std::optional<Head>>> Inspect(Link& link, const Target& target,
                                                  Duration limit) {
  CO_ASSIGN_OR_RETURN(const Rows server, co_await link.RunOne(Statement(kSelectServer), limit));
  if (server.Number(0, 1) == 0) {
    co_return absl::FailedPreconditionError(fmt::format(
        "PostgreSQL at {} runs with fsync = off, so a power cut would lose files; turn it on",
        target.name()));
  }
  if (server.Number(0, 0) == 0) co_return std::optional<Head>();

  CO_ASSIGN_OR_RETURN(const Rows format, co_await link.RunOne(Statement(kSelectFormat), limit));
  if (format.size() == 1 && format.Number(0, 0) != kFormat) {
    co_return absl::FailedPreconditionError(
        fmt::format("the database {} has format {} and this program reads format {}; run a newer "
                    "RedFS",
                    target.name(), format.Number(0, 0), kFormat));
  }
  CO_ASSIGN_OR_RETURN(const Rows rows, co_await link.RunOne(Statement(kSelectHead), limit));
  const absl::Status damaged = absl::DataLossError(
      fmt::format("the table redfs_head in {} is damaged; restore the database", target.name()));
  if (rows.size() != 1) co_return damaged;
  Head head{.cluster = rows.Number(0, 0),
            .identity = rows.Number(0, 1),
            .holds_names = rows.Number(0, 9) != 0,
            .term = rows.Number(0, 3),
            .served_term = rows.Number(0, 4),
            .sequence = rows.Number(0, 5),
            .holder = rows.Number(0, 6),
            .beat = rows.Number(0, 7),
            .lease = milliseconds(rows.Number(0, 8))};
  const std::string members(rows.Bytes(0, 2));
  for (const absl::string_view word : absl::StrSplit(members, ' ', absl::SkipEmpty())) {
    if (!absl::SimpleAtoi(word, &head.file_databases.emplace_back())) co_return damaged;
  }
  co_return std::optional<Head>(std::move(head));
}

Task<absl::Status> CreateTables(Link& link, Head head, Duration limit) {
  std::vector<Statement> statements;
  for (const char* sql : {kLockSchema, kCreateHead, kCreateRecords, kInsertHead}) {
    statements.emplace_back(sql);
  }
  statements.back().Number(kFormat).Number(head.cluster).Number(head.identity);
  statements.back().Number(head.holds_names ? 1 : 0).Bytes(absl::StrJoin(head.file_databases, " "));
  co_return (co_await link.Run(std::move(statements), limit)).status();
}

Task<absl::StatusOr<std::optional<uint64_t>>> Claim(Link& link, Head seen, uint64_t term,
                                                    uint64_t holder, Duration lease) {
  Statement claim(kClaim);
  claim.Number(seen.identity).Number(seen.term).Number(seen.beat);
  claim.Number(term).Number(holder).Number(std::chrono::ceil<milliseconds>(lease).count());
  CO_ASSIGN_OR_RETURN(const Rows rows, co_await link.RunOne(std::move(claim), lease));
  std::optional<uint64_t> sequence;
  if (rows.size() == 1) sequence = rows.Number(0, 0);
  co_return sequence;
}

Task<absl::Status> Release(Link& link, uint64_t term, Duration limit) {
  Statement release("UPDATE redfs_head SET holder = 0 WHERE term = $1");
  release.Number(term);
  co_return (co_await link.RunOne(std::move(release), limit)).status();
}

Task<absl::Status> Knock(Link& link, Duration limit) {
  Statement knock("UPDATE redfs_head SET knocks = knocks + 1");
  co_return (co_await link.RunOne(std::move(knock), limit)).status();
}

Task<absl::StatusOr<Receipt>> Apply(Link& link, Position after, uint64_t beat, const Writes& writes,
                                    Duration limit) {
  std::vector<std::string_view> deleted;
  std::vector<std::string_view> keys;
  std::vector<std::string_view> values;
  for (const auto& [key, value] : writes) {
    (value ? keys : deleted).push_back(key);
    if (value) values.push_back(*value);
  }
  Statement apply(kApply);
  apply.Number(after.identity).Number(after.term).Number(after.sequence).Number(beat);
  apply.Array(deleted).Array(keys).Array(values);
  CO_ASSIGN_OR_RETURN(const Rows rows, co_await link.RunOne(std::move(apply), limit));
  if (rows.size() != 1) co_return Receipt();
  co_return Receipt{.applied = true, .knocks = rows.Number(0, 0), .fsync = rows.Number(0, 1) != 0};
}

Statement SelectKeys(const std::vector<std::string_view>& keys) {
  Statement select("SELECT key, value FROM redfs_records WHERE key = ANY ($1::bytea[])");
  select.Array(keys);
  return select;
}

Statement SelectRange(const KeyRange& range, size_t limit) {
  Statement select(
      "SELECT key, value FROM redfs_records WHERE key >= $1 AND key < $2 ORDER BY key LIMIT $3");
  select.Bytes(range.from).Bytes(range.to).Number(std::min<uint64_t>(limit, INT64_MAX));
  return select;
}

Statement SelectPosition(uint64_t identity) {
  Statement select("SELECT identity, term, sequence FROM redfs_head WHERE identity = $1");
  select.Number(identity);
  return select;
}

Position PositionOf(const Rows& rows) {
  if (rows.size() != 1) return {};
  return {rows.Number(0, 0), rows.Number(0, 1), rows.Number(0, 2)};
}

Statement SelectReplication() { return Statement(kSelectReplication); }

std::string DescribeReplication(const Rows& rows, const Target& target) {
  const uint64_t synchronous = rows.Number(0, 0);
  const uint64_t connected = rows.Number(0, 1);
  const std::string where = "in PostgreSQL at " + target.name();
  if (synchronous > 0) {
    return fmt::format("{} copies, {}: the primary and {}", synchronous + 1, where,
                       Standbys(synchronous, "synchronous"));
  }
  if (connected == 0) return fmt::format("one copy, {}, which has no standby", where);
  return fmt::format("one copy, {}: its {} may lack the latest changes", where,
                     Standbys(connected, "asynchronous"));
}

}  // namespace redfs::meta::postgres

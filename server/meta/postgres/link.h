// One connection to the primary of a PostgreSQL database, on the current loop.
#pragma once

#include <cstdint>
#include <memory>
#include <string>
#include <string_view>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "base/fd_watch.h"
#include "server/meta/postgres/target.h"

struct pg_conn;    // NOLINT(readability-identifier-naming): libpq's.
struct pg_result;  // NOLINT(readability-identifier-naming)

namespace redfs::meta::postgres {

// Values never become part of the SQL: they travel beside it, in binary.
struct Statement {
  explicit Statement(const char* text) : sql(text) {}

  Statement& Number(uint64_t number);                             // A bigint.
  Statement& Bytes(std::string_view bytes);                       // A bytea.
  Statement& Array(const std::vector<std::string_view>& values);  // A bytea[].

  const char* sql;  // A constant: each is prepared once for each connection.
  std::vector<std::string> parameters;
};

class Rows {
 public:
  explicit Rows(pg_result* result);

  size_t size() const;
  std::string_view Bytes(size_t row, int column) const;  // Of a bytea or a text.
  uint64_t Number(size_t row, int column) const;         // Of a bigint or a boolean.

 private:
  std::unique_ptr<pg_result, void (*)(pg_result*)> result_;
};

class Link {
 public:
  // The target must outlive the link.
  explicit Link(Target& target);
  ~Link();

  // Connects if need be, sends the statements in one pipeline, and returns the rows of each. Unless
  // they begin a transaction of their own, they are one, which is durable when this returns.
  // Any failure closes the connection and is Unavailable, and leaves the outcome unknown.
  // One call at a time. `limit` counts from when there is a connection.
  Task<absl::StatusOr<std::vector<Rows>>> Run(std::vector<Statement> statements, Duration limit);
  Task<absl::StatusOr<Rows>> RunOne(Statement statement, Duration limit);

  // Fails the call that is running, if any, and closes the connection. The next call makes another.
  void Close();

  // Has the target's next connections start with another host than this one's.
  void DistrustHost();

 private:
  Task<absl::Status> Connect();
  Task<absl::StatusOr<std::vector<Rows>>> Exchange(const std::vector<Statement>& statements);
  Task<absl::Status> Flush();
  Task<absl::StatusOr<pg_result*>> NextResult();
  bool HasInput() const;
  absl::Status Broken() const;

  Target& target_;
  size_t host_ = 0;
  std::unique_ptr<pg_conn, void (*)(pg_conn*)> connection_;
  std::unique_ptr<FdWatch> watch_;
  Fd socket_;
  absl::flat_hash_map<const char*, std::string> prepared_;
  bool running_ = false;
  std::string trouble_;  // Why the running call has to fail.
};

}  // namespace redfs::meta::postgres

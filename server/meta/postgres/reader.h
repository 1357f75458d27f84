// Reads from one database. All that is asked while a round trip is under way shares the next.
#pragma once

#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "server/meta/postgres/schema.h"

namespace redfs::meta::postgres {

class Reader {
 public:
  enum class Mode : uint8_t {
    kLatest,    // Each round trip sees what has been committed by then.
    kSnapshot,  // All see what the first did. After a failure, all fail until EndSnapshot().
  };

  // A read fails unless the database has come as far as `least` had when the read was sent, so a
  // primary that has been replaced is not believed. A term of 0 stands for any.
  Reader(Target& target, Mode mode, const Position& least)
      : target_(target), link_(target), mode_(mode), least_(least) {}

  // The values, in the order of the keys.
  Task<absl::StatusOr<std::vector<std::optional<std::string>>>> Get(std::vector<std::string> keys);
  Task<absl::StatusOr<std::vector<KeyValue>>> Scan(KeyRange range, size_t limit);
  Task<absl::StatusOr<Rows>> Query(Statement statement);

  // How many calls wait for an answer.
  size_t callers() const { return callers_; }

  // Lets the next read begin a new snapshot. REQUIRES: no other call is running.
  Task<> EndSnapshot();

  // Fails the reads that are under way.
  void Disconnect() { link_.Close(); }
  // Fails all reads from now on, too.
  void Close();

 private:
  struct Round;

  std::shared_ptr<Round> Join();
  Task<absl::Status> Await(Round& round);
  Task<absl::Status> Run(Round& round);

  const Target& target_;
  Link link_;
  const Mode mode_;
  const Position& least_;
  std::shared_ptr<Round> next_;
  Mutex turn_;
  size_t callers_ = 0;
  bool in_snapshot_ = false;
  absl::Status failure_;
  bool closed_ = false;
};

}  // namespace redfs::meta::postgres

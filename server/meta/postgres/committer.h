// Writes to one database, in numbered batches: all that comes while one commits shares the next.
#pragma once

#include <deque>
#include <functional>
#include <memory>

#include "server/meta/postgres/schema.h"
#include "server/meta/postgres/tenure.h"

namespace redfs::meta::postgres {

// A batch whose outcome is unknown is sent again, to whichever host is the primary by then, until
// it is known to be durable or the term ends. Empty batches keep the lease alive.
class Committer {
 public:
  using Sequence = uint64_t;

  class Listener {
   public:
    // Takes the batch, which is the one numbered durable().
    virtual void OnDurable(Writes writes) = 0;
    virtual void OnDisconnected() = 0;

   protected:
    ~Listener() = default;
  };

  // `index` is the database's in the tenure.
  Committer(Target& target, Position start, Tenure& tenure, size_t index, Listener& listener)
      : target_(target),
        link_(target),
        position_(start),
        tenure_(tenure),
        index_(index),
        listener_(listener) {}

  // Returns once the term has ended and Close() has been called.
  Task<> Run();
  void Close();

  // Returns the batch that they have joined.
  Sequence Add(const Writes& writes);
  Task<absl::Status> AwaitDurable(Sequence sequence);

  Sequence durable() const { return position_.sequence; }
  const Position& position() const { return position_; }

  // No batch starts between a Pause() and its Resume(). Returns the last one that has.
  Sequence Pause();
  void Resume();

  // When a standby was last heard to have had a call.
  Instant knocked_at() const { return knocked_at_; }

 private:
  struct Batch {
    Writes writes;
    uint64_t bytes = 0;
  };

  Task<bool> Commit(const Writes& writes);

  Target& target_;
  Link link_;
  Position position_;
  Tenure& tenure_;
  const size_t index_;
  Listener& listener_;
  std::deque<Batch> batches_;  // From durable() + 1 on.
  bool committing_ = false;    // The first of them.
  int pauses_ = 0;
  uint64_t beat_ = 0;
  std::optional<uint64_t> knocks_;
  Instant knocked_at_;
  Condition work_;
  Condition progress_;
};

}  // namespace redfs::meta::postgres

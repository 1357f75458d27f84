// Where the metadata is kept, and whose turn it is to change it.
#pragma once

#include <memory>

#include "server/meta/stores.h"

namespace redfs::meta {

// A span of time in which this process alone may change the stores, and may trust its caches.
class Term {
 public:
  virtual ~Term() = default;

  virtual Stores& stores() = 0;

  // Once false, it stays false, and every transaction fails with Unavailable. It is false before
  // any other process's term can begin.
  virtual bool valid() const = 0;

  // Whether the stores are known to have lost changes that an earlier term had acknowledged.
  virtual bool went_back() const { return false; }

  // Waits until the term is no longer valid, and says why. Stop() ends the wait too.
  virtual Task<absl::Status> AwaitEnd() = 0;

  // Fails the transactions that have not finished, and lets another process take over at once.
  // Must be awaited before destruction, and may be repeated.
  virtual Task<> Stop() = 0;
};

// Belongs to the loop that opened it, and must outlive its terms.
class Backend {
 public:
  virtual ~Backend() = default;

  // Makes one attempt, which takes at most some seconds. Null while it is another process's term;
  // Unavailable if the stores are out of reach. Any other error needs an operator.
  virtual Task<absl::StatusOr<std::unique_ptr<Term>>> TryBeginTerm() = 0;

  // For use between terms: read-only, and each transaction sees all that any server had finished
  // before it began. Null if there is no such thing yet.
  virtual Stores* shared_stores() { return nullptr; }

  // Says that a call has come. An active server that gets none makes way for a standby that does.
  virtual void NoteCall() {}

  // Cuts short the attempt that is running, and closes the shared stores.
  virtual void Interrupt() {}
};

}  // namespace redfs::meta

// Reads a range of any size in bounded memory, letting other work run between pages.
#pragma once

#include <functional>

#include "base/loop.h"
#include "server/meta/kv_store.h"

namespace redfs::meta {

inline bool Contains(const KeyRange& range, const std::string& key) {
  return range.from <= key && key < range.to;
}

class KeyPager {
 public:
  static constexpr size_t kPagePairs = 256;

  KeyPager(KvStore& store, KeyRange range) : store_(store), range_(std::move(range)) {}

  bool done() const { return done_; }

  // Each page is a transaction of its own. The last may be empty.
  Task<absl::StatusOr<std::vector<KeyValue>>> Next() {
    CO_ASSIGN_OR_RETURN(auto page, co_await ScanOnce(store_, range_, kPagePairs));
    done_ = page.size() < kPagePairs;
    if (!done_) {
      range_.SkipPast(page.back().key);
      co_await Yield();
    }
    co_return page;
  }

 private:
  KvStore& store_;
  KeyRange range_;
  bool done_ = false;
};

inline Task<absl::Status> ForEachPair(KvStore& store, KeyRange range,
                                      std::function<void(const KeyValue&)> visit) {
  KeyPager pager(store, std::move(range));
  while (!pager.done()) {
    CO_ASSIGN_OR_RETURN(const std::vector<KeyValue> page, co_await pager.Next());
    for (const KeyValue& pair : page) visit(pair);
  }
  co_return absl::OkStatus();
}

}  // namespace redfs::meta

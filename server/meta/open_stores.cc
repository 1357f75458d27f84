#include "server/meta/open_stores.h"

#include "base/random.h"
#include "base/sync.h"
#include "server/meta/keys.h"
#include "server/meta/name_tree.h"
#include "server/meta/postgres/backend.h"
#include "server/meta/rocks_store.h"
#include "server/meta/state_directory.h"

namespace redfs::meta {
namespace {

constexpr uint32_t kFormat = 1;

Task<absl::StatusOr<wire::IdentityRecord>> ReadOrFormat(Transaction& transaction,
                                                        ClusterId cluster) {
  CO_ASSIGN_OR_RETURN(const auto stored, co_await transaction.Get(keys::Identity()));
  if (stored) co_return CheckIdentity(*stored, cluster);
  const wire::IdentityRecord identity = NewIdentity(cluster);
  PutRecord(transaction, keys::Identity(), identity);
  MakeRoot(transaction);
  co_return identity;
}

// A store that only one process can open has one term, which lasts until it is stopped.
class EmbeddedTerm final : public Term {
 public:
  explicit EmbeddedTerm(const Stores& stores) : stores_(stores) {}

  Stores& stores() override { return stores_; }
  bool valid() const override { return valid_; }

  Task<absl::Status> AwaitEnd() override {
    while (valid_) co_await ended_.Wait();
    co_return absl::CancelledError("the server is stopping");
  }

  Task<> Stop() override {
    valid_ = false;
    ended_.NotifyAll();
    co_return;
  }

 private:
  Stores stores_;
  bool valid_ = true;
  Condition ended_;
};

class EmbeddedBackend final : public Backend {
 public:
  explicit EmbeddedBackend(std::unique_ptr<KvStore> store) : stores_(std::move(store)) {}

  Task<absl::StatusOr<std::unique_ptr<Term>>> TryBeginTerm() override {
    co_return std::make_unique<EmbeddedTerm>(stores_);
  }

 private:
  const Stores stores_;
};

// A term that owns its back end.
class LoneTerm final : public Term {
 public:
  LoneTerm(std::unique_ptr<Backend> backend, std::unique_ptr<Term> term)
      : backend_(std::move(backend)), term_(std::move(term)) {}

  Stores& stores() override { return term_->stores(); }
  bool valid() const override { return term_->valid(); }
  Task<absl::Status> AwaitEnd() override { return term_->AwaitEnd(); }
  Task<> Stop() override { return term_->Stop(); }

 private:
  const std::unique_ptr<Backend> backend_;
  const std::unique_ptr<Term> term_;
};

absl::StatusOr<std::unique_ptr<KvStore>> OpenEmbeddedStore(const MetaOptions& options,
                                                           bool replacing) {
  if (options.open_store) return options.open_store();
  const StateDirectory state(options.state_directory);
  if (state.UsesDatabase() && !replacing) {
    return absl::FailedPreconditionError(
        "this server's metadata is in PostgreSQL; put `database` back in its configuration, or "
        "move "
        "the metadata with `redfs backup` and `redfs restore`");
  }
  ASSIGN_OR_RETURN(const auto peeked, PeekRocksStore(state.embedded_store(), keys::Identity()));
  if (peeked) RETURN_IF_ERROR(CheckIdentity(*peeked, options.cluster).status());
  if (!peeked) RETURN_IF_ERROR(state.SetUsesDatabase(false));
  return OpenRocksStore(state.embedded_store(), options.memory_bytes / 8 * 7);
}

absl::StatusOr<std::unique_ptr<Backend>> Open(const MetaOptions& options, bool replacing) {
  if (!options.database.empty()) return postgres::OpenBackend(options, replacing);
  if (!options.file_databases.empty()) {
    return absl::InvalidArgumentError("`file_databases` needs a `database` for the names");
  }
  auto store = OpenEmbeddedStore(options, replacing);
  RETURN_IF_ERROR(Annotate(store.status(), options.state_directory));
  return std::make_unique<EmbeddedBackend>(*std::move(store));
}

}  // namespace

wire::IdentityRecord NewIdentity(ClusterId cluster) {
  wire::IdentityRecord identity;
  identity.set_format(kFormat);
  identity.set_cluster(Raw(cluster));
  identity.set_store(RandomId());
  return identity;
}

absl::StatusOr<wire::IdentityRecord> CheckIdentity(const std::string& stored, ClusterId cluster) {
  ASSIGN_OR_RETURN(auto identity, ParseRecord<wire::IdentityRecord>(stored));
  if (identity.format() != kFormat) {
    return absl::FailedPreconditionError(fmt::format(
        "the metadata has format {} and this program reads format {}; run a newer RedFS",
        identity.format(), kFormat));
  }
  if (identity.cluster() != Raw(cluster)) {
    return absl::FailedPreconditionError(
        fmt::format("the metadata belongs to cluster {:016x}, not {:016x}; check the configuration",
                    identity.cluster(), Raw(cluster)));
  }
  return identity;
}

absl::StatusOr<std::unique_ptr<Backend>> OpenBackend(const MetaOptions& options) {
  return Open(options, /*replacing=*/false);
}

Task<absl::StatusOr<std::unique_ptr<Term>>> OpenStoresAlone(MetaOptions options) {
  CO_ASSIGN_OR_RETURN(std::unique_ptr<Backend> backend, Open(options, /*replacing=*/true));
  // A server that has died leaves a term that has yet to run out.
  Backoff backoff(options.term_lease + std::chrono::seconds(1));
  auto term = co_await backend->TryBeginTerm();
  while (term.ok() && *term == nullptr) {
    if (co_await backoff.Pause()) {
      term = co_await backend->TryBeginTerm();
    } else {
      term = absl::FailedPreconditionError("a metadata server is active; stop them all first");
    }
  }
  CO_RETURN_IF_ERROR(term.status());
  co_return std::make_unique<LoneTerm>(std::move(backend), *std::move(term));
}

Task<absl::StatusOr<wire::IdentityRecord>> IdentifyOrFormat(Stores& stores, ClusterId cluster) {
  co_return co_await Transact(stores.names(), ReadOrFormat, cluster);
}

Task<absl::Status> ForgetRuns(Stores& stores) {
  CO_ASSIGN_OR_RETURN(auto runs, co_await ScanOnce(stores.names(), keys::AllRuns(), SIZE_MAX));
  std::vector<std::string> deletes;
  for (KeyValue& run : runs) deletes.push_back(std::move(run.key));
  co_return co_await DeleteOnce(stores.names(), std::move(deletes));
}

}  // namespace redfs::meta

#include "recovery/meta_link.h"

#include "proto/meta_wire.h"
#include "server/meta/key_pager.h"

namespace redfs::recovery {
namespace {

using meta::KeyRange;
using meta::KeyValue;

// Unless it is of a snapshot, each read stands alone.
class RemoteReads final : public meta::ReadOnlyTransaction {
 public:
  RemoteReads(std::shared_ptr<Connection> connection, wire::ScanRequest target)
      : connection_(std::move(connection)), request_(std::move(target)) {}

  Task<absl::StatusOr<std::optional<std::string>>> Get(const std::string& key) override {
    const KeyRange range{key, key + '\0'};
    CO_ASSIGN_OR_RETURN(std::vector<KeyValue> found, co_await Scan(range, 1));
    std::optional<std::string> value;
    if (!found.empty()) value = std::move(found.front().value);
    co_return value;
  }

  Task<absl::StatusOr<std::vector<KeyValue>>> Scan(const KeyRange& range, size_t limit) override {
    std::vector<KeyValue> pairs;
    request_.set_from(range.from);
    request_.set_to(range.to);
    while (pairs.size() < limit) {
      request_.set_limit(std::min(limit - pairs.size(), meta::KeyPager::kPagePairs));
      auto call = Call<wire::Pairs>(connection_, wire::META_SCAN, request_.SerializeAsString());
      CO_ASSIGN_OR_RETURN(wire::Pairs page, co_await call);
      const int count = std::min(page.keys_size(), page.values_size());
      for (int i = 0; i < count; ++i) {
        pairs.push_back({std::move(*page.mutable_keys(i)), std::move(*page.mutable_values(i))});
      }
      if (count == 0 || (!page.cut_short() && std::cmp_less(count, request_.limit()))) break;
      request_.set_from(pairs.back().key + '\0');
    }
    co_return pairs;
  }

  Task<absl::Status> Finish(bool /*apply*/) override { co_return absl::OkStatus(); }

 private:
  const std::shared_ptr<Connection> connection_;
  wire::ScanRequest request_;
};

class RemoteStore final : public meta::KvStore {
 public:
  RemoteStore(std::shared_ptr<Connection> connection, wire::ScanRequest target)
      : connection_(std::move(connection)), target_(std::move(target)) {}

  std::unique_ptr<meta::Transaction> Begin() override {
    return std::make_unique<RemoteReads>(connection_, target_);
  }

  std::unique_ptr<KvStore> Snapshot() override {
    REDFS_CHECK(target_.snapshot());
    return std::make_unique<RemoteStore>(connection_, target_);
  }

  std::string DescribeRedundancy() const override { return "that of " + connection_->peer(); }

 private:
  const std::shared_ptr<Connection> connection_;
  const wire::ScanRequest target_;
};

}  // namespace

Task<absl::StatusOr<MetaLink>> MetaLink::Connect(Transport& transport,
                                                 std::vector<Address> servers) {
  absl::Status status = absl::InvalidArgumentError("no metadata server was given");
  for (const Address& server : servers) {
    const auto connection = co_await transport.Connect(server, nullptr);
    status = connection.status();
    if (!status.ok()) continue;
    const MetaLink link(*connection);
    status = (co_await link.Status()).status();  // A standby refuses it.
    if (status.ok()) co_return link;
    link.Close();
  }
  co_return status;
}

Task<absl::StatusOr<wire::RecoveryStatus>> MetaLink::Status() const {
  return Call<wire::RecoveryStatus>(connection_, wire::META_RECOVERY_STATUS);
}

Task<absl::StatusOr<ClusterMap>> MetaLink::Map() const {
  auto call = Call<wire::ClusterMap>(connection_, wire::META_CLUSTER_MAP);
  CO_ASSIGN_OR_RETURN(const wire::ClusterMap map, co_await call);
  co_return FromWire(map);
}

Task<absl::Status> MetaLink::Confirm() const {
  auto call = Call<wire::Empty>(connection_, wire::META_CONFIRM);
  co_return (co_await call).status();
}

Task<absl::StatusOr<wire::BackupRecord>> MetaLink::BackUp() const {
  return Call<wire::BackupRecord>(connection_, wire::META_BACK_UP);
}

Task<absl::StatusOr<bool>> MetaLink::IsLiveWriter(MountId writer) const {
  wire::WriterState state;
  state.set_id(Raw(writer));
  auto call =
      Call<wire::WriterState>(connection_, wire::META_CHECK_WRITER, state.SerializeAsString());
  CO_ASSIGN_OR_RETURN(state, co_await call);
  co_return state.live();
}

Task<absl::StatusOr<meta::Stores>> MetaLink::OpenSnapshot() const {
  auto call = Call<wire::SnapshotOpened>(connection_, wire::META_OPEN_SNAPSHOT);
  CO_ASSIGN_OR_RETURN(const wire::SnapshotOpened opened, co_await call);
  co_return MakeStores(opened.stores(), /*snapshot=*/true);
}

meta::Stores MetaLink::Current(const meta::Stores& snapshot) const {
  return MakeStores(snapshot.all().size(), /*snapshot=*/false);
}

meta::Stores MetaLink::MakeStores(size_t count, bool snapshot) const {
  wire::ScanRequest target;
  target.set_snapshot(snapshot);
  auto names = std::make_shared<RemoteStore>(connection_, target);
  std::vector<std::shared_ptr<meta::KvStore>> files;
  for (size_t index = 1; index < count; ++index) {
    target.set_store(index);
    files.push_back(std::make_shared<RemoteStore>(connection_, target));
  }
  return meta::Stores(std::move(names), std::move(files));
}

}  // namespace redfs::recovery

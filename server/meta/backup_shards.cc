#include "server/meta/backup_shards.h"

#include "proto/meta_wire.h"
#include "store_client/page_summer.h"
#include "store_client/shard_list.h"

namespace redfs::meta {
namespace {

// A shard's serial is the backup's id, followed by the part's number in this many bits.
constexpr int kPartBits = 20;
constexpr uint32_t kMaxPart = (1U << kPartBits) - 1;
constexpr size_t kPartBytes = kMaxPayloadBytes;

constexpr uint32_t kShardsPerList = 256;
constexpr Duration kRetryLimit = std::chrono::seconds(5);  // For one part.

Task<absl::Status> FindOn(StoreClient& store, DeviceId device, StoredBackups& found) {
  CO_ASSIGN_OR_RETURN(const auto node, co_await store.nodes().Connect(device));
  ShardLister lister(device, {kBackupOrigin, 0});
  while (true) {
    CO_ASSIGN_OR_RETURN(const auto page, co_await lister.Next(*node, kShardsPerList));
    if (page.empty()) co_return absl::OkStatus();
    for (const ListedShard& shard : page) {
      if (shard.id.origin != kBackupOrigin) co_return absl::OkStatus();
      found[shard.id.serial >> kPartBits].parts[shard.id.serial & kMaxPart].push_back(
          {{device, shard.id}, shard.length});
    }
  }
}

}  // namespace

Task<StoredBackups> FindBackups(StoreClient& store) {
  co_await store.nodes().Refresh();
  StoredBackups found;
  std::vector<Task<absl::Status>> searches;
  for (const DeviceInfo& device : store.nodes().map().devices) {
    searches.push_back(FindOn(store, device.id, found));
  }
  (co_await AllOf(std::move(searches))).IgnoreError();
  co_return found;
}

ShardSink::ShardSink(StoreClient& store, uint64_t id, uint32_t copies, const bool& cancelled)
    : store_(store), copies_(copies), cancelled_(cancelled) {
  record_.set_id(id);
}

Task<absl::Status> ShardSink::Write(std::string bytes) {
  if (cancelled_) co_return absl::CancelledError("the server is stopping");
  record_.set_bytes(record_.bytes() + bytes.size());
  pending_ += bytes;
  while (pending_.size() >= kPartBytes) CO_RETURN_IF_ERROR(co_await WriteNextPart());
  co_return absl::OkStatus();
}

Task<absl::Status> ShardSink::Flush() {
  if (pending_.empty()) co_return absl::OkStatus();
  co_return co_await WriteNextPart();
}

Task<absl::StatusOr<wire::BackupRecord>> ShardSink::Seal(Timestamp taken_at) {
  *record_.mutable_taken_at() = ToWire(taken_at);
  const Buffer seal = Buffer::CopyOf(record_.SerializeAsString());
  CO_RETURN_IF_ERROR(co_await WritePart(0, seal));
  for (const DeviceId device : devices_) record_.add_devices(Raw(device));
  co_return record_;
}

Task<absl::Status> ShardSink::WriteNextPart() {
  if (record_.parts() == kMaxPart) {
    co_return absl::OutOfRangeError("a backup on the data nodes holds up to 4 TiB; use a file");
  }
  record_.set_parts(record_.parts() + 1);
  const Buffer bytes = Buffer::CopyOf(std::string_view(pending_).substr(0, kPartBytes));
  pending_.erase(0, bytes.size());
  co_return co_await WritePart(record_.parts(), bytes);
}

// A failed attempt may leave copies behind, which are as good as the others.
Task<absl::Status> ShardSink::WritePart(uint32_t part, Buffer bytes) {
  const ShardId shard{kBackupOrigin, record_.id() << kPartBits | part};
  Backoff backoff(kRetryLimit);
  while (true) {
    absl::Status status = co_await TryToWritePart(shard, bytes);
    if (status.ok() || cancelled_) co_return status;
    if (!co_await backoff.Pause()) co_return status;
  }
}

Task<absl::Status> ShardSink::TryToWritePart(ShardId shard, Buffer bytes) {
  WriterTag writer;
  writer.policy.k = 1;
  writer.policy.m = copies_ - 1;
  CO_ASSIGN_OR_RETURN(const Placement placement, co_await store_.Place(writer.policy));
  PageSummer summer(shard, 0);
  summer.Add(bytes.view());
  std::vector<Task<absl::Status>> appends;
  for (const DeviceId device : placement.devices) {
    appends.push_back(store_.Append(
        writer, {.location = {device, shard}, .bytes = {bytes}, .checksums = summer.checksums()}));
  }
  CO_RETURN_IF_ERROR(co_await AllOf(std::move(appends)));
  devices_.insert(placement.devices.begin(), placement.devices.end());
  co_return absl::OkStatus();
}

Task<absl::StatusOr<std::string>> ShardSource::Read() {
  if (backup_.parts.upper_bound(last_part_read_) == backup_.parts.end()) co_return std::string();
  co_return co_await ReadPart(++last_part_read_);
}

Task<absl::StatusOr<wire::BackupRecord>> ShardSource::ReadSeal() {
  if (!backup_.sealed()) co_return absl::DataLossError("it is unfinished, or its seal is lost");
  CO_ASSIGN_OR_RETURN(const std::string seal, co_await ReadPart(0));
  CO_ASSIGN_OR_RETURN(wire::BackupRecord record, ParseRecord<wire::BackupRecord>(seal));
  if (backup_.parts.size() <= record.parts()) {
    co_return absl::DataLossError(
        fmt::format("only {} of its {} parts are on the nodes that answer",
                    backup_.parts.size() - 1, record.parts()));
  }
  co_return record;
}

Task<absl::StatusOr<std::string>> ShardSource::ReadPart(uint32_t part) {
  absl::Status status = absl::DataLossError("no node that answers has it");
  if (const auto copies = backup_.parts.find(part); copies != backup_.parts.end()) {
    for (const StoredBackup::Copy& copy : copies->second) {
      std::string bytes(std::min<uint64_t>(copy.length, kPartBytes), '\0');
      ShardRead read;
      read.Add(0, bytes);
      status = co_await store_.Read(copy.location, read);
      if (status.ok()) co_return bytes;
    }
  }
  co_return absl::DataLossError(fmt::format("part {} cannot be read: {}", part, status));
}

}  // namespace redfs::meta

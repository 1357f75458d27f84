// Backups on the data nodes. The stream is cut into parts, and each part is a shard with plain
// copies in distinct failure domains. Their ids say all that is needed to find them again.
#pragma once

#include <cstdint>
#include <map>
#include <set>
#include <string>
#include <vector>

#include "server/meta/backup_format.h"
#include "store_client/store_client.h"

namespace redfs::meta {

// The shards of one backup that were found.
struct StoredBackup {
  struct Copy {
    ShardLocation location;
    uint64_t length = 0;
  };

  // Part 0 is the seal, a BackupRecord, which is written last.
  std::map<uint32_t, std::vector<Copy>> parts;

  bool sealed() const { return parts.contains(0); }
};

// By id, which is when it was taken in milliseconds since 1970, or later if that was not the
// highest. Devices that are out of reach are left out.
using StoredBackups = std::map<uint64_t, StoredBackup>;
Task<StoredBackups> FindBackups(StoreClient& store);

class ShardSink final : public BackupSink {
 public:
  // Fails once `cancelled`, which must outlive it, is true.
  ShardSink(StoreClient& store, uint64_t id, uint32_t copies, const bool& cancelled);

  Task<absl::Status> Write(std::string bytes) override;
  // Writes what is left of the stream.
  Task<absl::Status> Flush();
  // Makes it a backup that a restore would use. REQUIRES: it has been flushed.
  Task<absl::StatusOr<wire::BackupRecord>> Seal(Timestamp taken_at);

 private:
  Task<absl::Status> WriteNextPart();
  Task<absl::Status> WritePart(uint32_t part, Buffer bytes);
  Task<absl::Status> TryToWritePart(ShardId shard, Buffer bytes);

  StoreClient& store_;
  const uint32_t copies_;
  const bool& cancelled_;
  wire::BackupRecord record_;
  std::set<DeviceId> devices_;
  std::string pending_;
};

// Reads each part from any copy that passes its checksums.
class ShardSource final : public BackupSource {
 public:
  ShardSource(StoreClient& store, const StoredBackup& backup) : store_(store), backup_(backup) {}

  Task<absl::StatusOr<std::string>> Read() override;

  // Also checks that some copy of each part was found.
  Task<absl::StatusOr<wire::BackupRecord>> ReadSeal();

 private:
  Task<absl::StatusOr<std::string>> ReadPart(uint32_t part);

  StoreClient& store_;
  const StoredBackup& backup_;
  uint32_t last_part_read_ = 0;
};

}  // namespace redfs::meta

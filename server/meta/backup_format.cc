#include "server/meta/backup_format.h"

#include <endian.h>

#include <cstring>

#include "base/checksum.h"
#include "proto/meta_wire.h"
#include "server/meta/key_pager.h"
#include "server/meta/keys.h"

namespace redfs::meta {
namespace {

constexpr uint32_t kVersion = 1;
constexpr size_t kNumberBytes = sizeof(uint32_t);
constexpr size_t kFrameBytes = 256 * kKiB;  // A frame ends with the pair that passes this.
constexpr size_t kMaxFrameBytes = 16 * kMiB;

std::string Encode(uint32_t number) {
  number = htobe32(number);
  return {reinterpret_cast<const char*>(&number), sizeof number};
}

uint32_t Decode(std::string_view bytes) {
  uint32_t number = 0;
  std::memcpy(&number, bytes.data(), sizeof number);
  return be32toh(number);
}

absl::Status Damaged(std::string_view how) {
  return absl::DataLossError(fmt::format("the backup is damaged: {}", how));
}

class FrameWriter {
 public:
  explicit FrameWriter(BackupSink& sink) : sink_(sink) {}

  // Each checksum covers all that came before, so that no frame can be lost, moved or swapped.
  Task<absl::Status> Write(const wire::BackupFrame& frame) {
    std::string bytes = std::exchange(preamble_, {}) + Encode(frame.ByteSizeLong());
    frame.AppendToString(&bytes);
    crc_ = ExtendCrc32c(crc_, bytes);
    bytes += Encode(~crc_);
    return sink_.Write(std::move(bytes));
  }

 private:
  BackupSink& sink_;
  std::string preamble_ = std::string(kBackupMagic) + Encode(kVersion);
  uint32_t crc_ = ~0U;
};

}  // namespace

Task<absl::Status> WriteBackup(const Stores& snapshot, BackupSink& sink) {
  FrameWriter writer(sink);
  wire::BackupFrame frame;
  *frame.mutable_header()->mutable_taken_at() = ToWire(Timestamp::Now());
  const std::string key = keys::Identity();
  CO_ASSIGN_OR_RETURN(const auto identity,
                      co_await Transact(snapshot.names(), GetRecord<wire::IdentityRecord>, key));
  if (!identity) co_return absl::DataLossError("the metadata has lost its identity");
  *frame.mutable_header()->mutable_identity() = *identity;
  CO_RETURN_IF_ERROR(co_await writer.Write(frame));

  uint64_t total_pairs = 0;
  size_t frame_bytes = 0;
  for (KvStore* store : snapshot.all()) {
    KeyPager pager(*store, keys::Everything());
    while (!pager.done()) {
      CO_ASSIGN_OR_RETURN(std::vector<KeyValue> page, co_await pager.Next());
      for (KeyValue& pair : page) {
        if (frame_bytes >= kFrameBytes) {
          CO_RETURN_IF_ERROR(co_await writer.Write(frame));
          frame.Clear();
          frame_bytes = 0;
        }
        ++total_pairs;
        frame_bytes += pair.key.size() + pair.value.size();
        frame.mutable_pairs()->add_keys(std::move(pair.key));
        frame.mutable_pairs()->add_values(std::move(pair.value));
      }
    }
  }
  CO_RETURN_IF_ERROR(co_await writer.Write(frame));
  frame.set_total_pairs(total_pairs);
  co_return co_await writer.Write(frame);
}

Task<absl::StatusOr<wire::BackupHeader>> BackupReader::ReadHeader() {
  CO_ASSIGN_OR_RETURN(const std::string preamble,
                      co_await Take(kBackupMagic.size() + kNumberBytes));
  if (!preamble.starts_with(kBackupMagic)) co_return absl::DataLossError("this is no RedFS backup");
  const uint32_t version = Decode(std::string_view(preamble).substr(kBackupMagic.size()));
  if (version > kVersion) {
    co_return absl::FailedPreconditionError(
        fmt::format("the backup has format {} and this program reads format {}; run a newer RedFS",
                    version, kVersion));
  }
  crc_ = ExtendCrc32c(crc_, preamble);
  CO_ASSIGN_OR_RETURN(const wire::BackupFrame frame, co_await ReadFrame());
  if (!frame.has_header()) co_return Damaged("it has no header");
  co_return frame.header();
}

Task<absl::StatusOr<std::vector<KeyValue>>> BackupReader::ReadPairs() {
  CO_ASSIGN_OR_RETURN(wire::BackupFrame frame, co_await ReadFrame());
  std::vector<KeyValue> pairs;
  if (frame.has_total_pairs()) {
    if (frame.total_pairs() != pairs_) co_return Damaged("records are missing");
    CO_ASSIGN_OR_RETURN(const std::string more, co_await source_.Read());
    if (!buffered_.empty() || !more.empty()) co_return Damaged("something follows its end");
    co_return pairs;
  }
  wire::Pairs& stored = *frame.mutable_pairs();
  if (stored.keys().empty() || stored.keys_size() != stored.values_size()) {
    co_return Damaged("a frame is malformed");
  }
  for (int i = 0; i < stored.keys_size(); ++i) {
    pairs.push_back({std::move(*stored.mutable_keys(i)), std::move(*stored.mutable_values(i))});
  }
  pairs_ += pairs.size();
  co_return pairs;
}

Task<absl::StatusOr<std::string>> BackupReader::Take(size_t size) {
  while (buffered_.size() < size) {
    CO_ASSIGN_OR_RETURN(const std::string more, co_await source_.Read());
    if (more.empty()) co_return Damaged("it is cut short");
    buffered_ += more;
  }
  std::string taken = buffered_.substr(0, size);
  buffered_.erase(0, size);
  co_return taken;
}

Task<absl::StatusOr<wire::BackupFrame>> BackupReader::ReadFrame() {
  CO_ASSIGN_OR_RETURN(const std::string length, co_await Take(kNumberBytes));
  if (Decode(length) > kMaxFrameBytes) co_return Damaged("a frame is too long");
  CO_ASSIGN_OR_RETURN(const std::string bytes, co_await Take(Decode(length)));
  CO_ASSIGN_OR_RETURN(const std::string checksum, co_await Take(kNumberBytes));
  crc_ = ExtendCrc32c(ExtendCrc32c(crc_, length), bytes);
  if (Decode(checksum) != ~crc_) co_return Damaged("a frame fails its checksum");
  wire::BackupFrame frame;
  if (!frame.ParseFromString(bytes)) co_return Damaged("a frame is malformed");
  co_return frame;
}

}  // namespace redfs::meta

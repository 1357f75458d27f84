// Pins the stored bytes to docs/formats.md.
#include "server/store/format.h"

#include <fmt/format.h>

#include <filesystem>

#include "server/rocks/database.h"
#include "server/store/nvme_format.h"
#include "tests/support/support.h"

namespace redfs::store {
namespace {

using testing::Must;

std::string Hex(std::string_view bytes) {
  const std::vector<uint8_t> values(bytes.begin(), bytes.end());
  return fmt::format("{:02x}", fmt::join(values, ""));
}

TEST_CASE("labels have their golden bytes") {
  const Label label{ClusterId{0x0102030405060708}, DeviceId{0x1112131415161718}};
  std::string bytes = label.Encode(Label::Kind::kDevice);
  CHECK(Hex(bytes) == "52656446536465760000000101020304050607081112131415161718470c6912");
  CHECK(Hex(label.Encode(Label::Kind::kIndex)) ==
        "526564465369647800000001010203040506070811121314151617185aac385a");
  CHECK(Must(Label::Decode(Label::Kind::kDevice, bytes)).device == label.device);
  CHECK(absl::IsNotFound(Label::Decode(Label::Kind::kIndex, bytes).status()));
  bytes[20] ^= 1;
  CHECK(absl::IsDataLoss(Label::Decode(Label::Kind::kDevice, bytes).status()));
}

TEST_CASE("index keys and values have their golden bytes") {
  const ShardId shard{0x0102030405060708, 9};
  CHECK(Hex(ShardKey(shard)) == "5301020304050607080000000000000009");
  CHECK(Hex(ChecksumKey(shard, 3)) == "430102030405060708000000000000000900000003");
  CHECK(Hex(DeferredKey(0x1234)) == "440000000000001234");
  CHECK(Hex(EncodeChecksums(std::vector<uint32_t>{0x0a0b0c0d, 1})) == "0a0b0c0d00000001");

  ShardRecord record{InodeId{5}, MountId{6}, 0x2001, {{0x100, 2}, {0x200, 1}}};
  CHECK(Hex(record.Encode()) ==
        "000000000000000500000000000000060000000000002001"
        "000000000000010000000002"
        "000000000000020000000001");
  CHECK(Must(ShardRecord::Decode(record.Encode())).Encode() == record.Encode());
  CHECK(absl::IsDataLoss(ShardRecord::Decode(record.Encode() + "x").status()));
  record.length = 0x2000;
  CHECK(absl::IsDataLoss(ShardRecord::Decode(record.Encode()).status()));
}

TEST_CASE("a deferred page's owner has its golden bytes") {
  const PageOwner owner{{0x0102030405060708, 9}, 0x1234, Lifetime::kHours};
  std::string value = EncodeDeferredPage(std::string(kPageBytes, 'x'), owner);
  CHECK(Hex(value.substr(kPageBytes - 1)) == "78010203040506070800000000000000090000123402");
  CHECK(EncodeDeferredPage(value.substr(0, kPageBytes), Must(DecodeDeferredOwner(value))) == value);
  CHECK(absl::IsDataLoss(DecodeDeferredOwner(value.substr(1)).status()));
  value.back() = kLifetimes;
  CHECK(absl::IsDataLoss(DecodeDeferredOwner(value).status()));
}

TEST_CASE("an NVMe page's metadata has its golden bytes, and names its owner") {
  const PageOwner owner{{0x0102030405060708, 9}, 3};
  const std::string tag = "010203040506070800000000000000090000000000000003";
  // Zeros in front leave the CRC alone, so this has CRC-16/T10-DIF's published check value.
  const std::string page = std::string(kPageBytes - 9, '\0') + "123456789";
  const NvmeFormat format{
      .metadata_bytes = 64, .guard = NvmeFormat::Guard::kCrc16, .guard_first = true};
  std::string metadata(64, '?');
  format.Describe(0x1234, page, owner, metadata);
  CHECK(Hex(metadata) == "d0db000000001234" + tag + std::string(64, '0'));
  CHECK(format.Matches(metadata, owner));
  CHECK_FALSE(format.Matches(metadata, owner.After(1)));
  CHECK_FALSE(format.Matches(metadata, {{owner.shard.origin, 10}, owner.page}));
}

TEST_CASE("RocksDB recovers every commit from a log that ends in zeros") {
  const testing::TempDirectory directory;
  const std::string live = directory.path() + "/live";
  const std::string crashed = directory.path() + "/crashed";
  const auto value = [](int i) { return testing::RandomBytes(1 + i * 1777, i); };
  rocksdb::Options options = rocks::BaseOptions({});
  options.create_if_missing = true;
  rocksdb::WriteOptions synced;
  synced.sync = true;
  const auto db = Must(rocks::Open(options, live, "test"));
  for (int i = 0; i < 40; ++i) REQUIRE(db->Put(synced, DeferredKey(i), value(i)).ok());
  std::filesystem::copy(live, crashed);
  uint64_t log_bytes = 0;
  for (const auto& file : std::filesystem::directory_iterator(crashed)) {
    if (file.path().extension() == ".log") log_bytes += file.file_size();
  }
  CHECK(log_bytes == 2 * kMiB);

  const auto recovered = Must(rocks::Open(options, crashed, "test"));
  std::string found;
  for (int i = 0; i < 40; ++i) {
    CHECK((recovered->Get({}, DeferredKey(i), &found).ok() && found == value(i)));
  }
  CHECK(recovered->Get({}, DeferredKey(40), &found).IsNotFound());
}

}  // namespace
}  // namespace redfs::store

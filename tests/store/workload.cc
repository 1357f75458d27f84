#include "tests/store/workload.h"

#include <algorithm>

#include "proto/page_checksum.h"
#include "tests/support/support.h"

namespace redfs::store {
namespace {

constexpr size_t kUsers = 4;

}  // namespace

std::vector<uint32_t> ChecksumsOf(ShardId shard, std::string_view contents, uint64_t begin,
                                  uint64_t end) {
  std::vector<uint32_t> checksums;
  for (uint64_t page = begin / kPageBytes; page * kPageBytes < end; ++page) {
    checksums.push_back(
        PageChecksum(shard, page, contents.substr(0, end).substr(page * kPageBytes, kPageBytes)));
  }
  return checksums;
}

Task<absl::Status> AppendRange(ShardStore& store, ShardId shard, std::string_view contents,
                               uint64_t begin, uint64_t end, Lifetime lifetime) {
  const std::vector<uint32_t> checksums = ChecksumsOf(shard, contents, begin, end);
  const Buffer payload = AllocatePages(DivideUp(end - begin, kPageBytes)).Slice(0, end - begin);
  contents.copy(payload.data(), end - begin, begin);
  Task<absl::Status> append = store.Append({.shard = shard,
                                            .offset = begin,
                                            .payload = payload,
                                            .checksums = checksums,
                                            .lifetime = lifetime});
  co_return co_await append;
}

Task<absl::StatusOr<std::string>> ReadChecked(ShardStore& store, ShardId shard, uint64_t first_page,
                                              uint64_t pages) {
  auto read = store.Read(shard, first_page * kPageBytes, AllocatePages(pages));
  CO_ASSIGN_OR_RETURN(const ShardBytes found, co_await read);
  const std::string_view bytes = found.bytes.view();
  REDFS_CHECK(found.checksums.size() == DivideUp(bytes.size(), kPageBytes));
  for (uint64_t i = 0; i < found.checksums.size(); ++i) {
    if (found.checksums[i] !=
        PageChecksum(shard, first_page + i, bytes.substr(i * kPageBytes, kPageBytes))) {
      co_return absl::DataLossError(fmt::format("page {} is corrupt", first_page + i));
    }
  }
  co_return std::string(bytes);
}

Workload::Workload(uint64_t seed, uint64_t max_shard_bytes)
    : random_(seed),
      max_shard_bytes_(max_shard_bytes),
      bytes_(testing::RandomBytes(2 * max_shard_bytes, seed)) {
  while (current_.size() < kUsers) current_.push_back(NewShard());
}

Task<absl::Status> Workload::Run(ShardStore& store, int steps) {
  std::vector<Task<absl::Status>> users;
  users.reserve(kUsers);
  for (size_t user = 0; user < kUsers; ++user) users.push_back(RunUser(store, user, steps));
  const absl::Status status = co_await AllOf(std::move(users));
  co_return broken_.ok() ? status : broken_;
}

Task<absl::Status> Workload::RunUser(ShardStore& store, size_t user, int steps) {
  for (int step = 0; step < steps; ++step) {
    const ShardId id = current_[user];
    const uint64_t choice = Below(16);
    if (choice == 0 || shards_[id].deleted || shards_[id].sent == max_shard_bytes_) {
      CO_RETURN_IF_ERROR(co_await Replace(store, user));
    } else if (choice == 1) {
      CO_RETURN_IF_ERROR(co_await RepeatSome(store, id));
    } else if (choice < 8) {
      CO_RETURN_IF_ERROR(co_await ReadSome(store, current_[Below(kUsers)]));
    } else {
      CO_RETURN_IF_ERROR(co_await AppendSome(store, id));
    }
  }
  co_return absl::OkStatus();
}

// Up to three appends in flight together: tiny, small or large, and aligned or not.
Task<absl::Status> Workload::AppendSome(ShardStore& store, ShardId id) {
  std::vector<Task<absl::Status>> appends;
  uint64_t end = shards_[id].sent;
  for (uint64_t count = 1 + Below(3); count > 0 && end < max_shard_bytes_; --count) {
    const std::array<uint64_t, 3> limits = {500, 3 * kPageBytes, max_shard_bytes_ / 4};
    const uint64_t begin = end;
    end += 1 + Below(limits[Below(limits.size())]);
    if (Below(3) == 0) end = RoundUp(end, kPageBytes);
    end = std::min(end, max_shard_bytes_);
    appends.push_back(AppendNext(store, id, end - begin));
  }
  co_return co_await AllOf(std::move(appends));
}

Task<absl::Status> Workload::AppendNext(ShardStore& store, ShardId id, uint64_t size) {
  Model& model = shards_[id];
  for (uint64_t turns = Below(3); turns > 0; --turns) co_await Yield();
  const uint64_t begin = std::exchange(model.sent, model.sent + size);
  const absl::Status status = co_await AppendRange(store, id, model.contents, begin, begin + size);
  if (absl::IsDataLoss(status) || (absl::IsOutOfRange(status) && !model.failed)) {
    co_return Broken(id, "a sound append was refused");
  }
  model.failed |= !status.ok();
  if (status.ok()) model.acknowledged = std::max(model.acknowledged, begin + size);
  co_return status;
}

Task<absl::Status> Workload::RepeatSome(ShardStore& store, ShardId id) {
  const Model& model = shards_[id];
  if (model.acknowledged == 0) co_return absl::OkStatus();
  const uint64_t end = 1 + Below(model.acknowledged);
  co_return co_await AppendRange(store, id, model.contents, Below(end), end);
}

Task<absl::Status> Workload::ReadSome(ShardStore& store, ShardId id) {
  const Model& model = shards_[id];
  const uint64_t promised = model.acknowledged;
  const uint64_t first_page = Below(promised / kPageBytes + 1);
  const uint64_t pages = 1 + Below(promised / kPageBytes + 2);
  const absl::StatusOr<std::string> bytes = co_await ReadChecked(store, id, first_page, pages);
  if (absl::IsNotFound(bytes.status())) {
    co_return promised == 0 || model.deleting ? absl::OkStatus() : Broken(id, "it is missing");
  }
  if (absl::IsDataLoss(bytes.status())) co_return Broken(id, "a read fails its checksums");
  CO_RETURN_IF_ERROR(bytes.status());
  const uint64_t offset = first_page * kPageBytes;
  if (bytes->size() < std::min(pages * kPageBytes, promised - offset) ||
      !model.contents.substr(offset).starts_with(*bytes)) {
    co_return Broken(id, "a read is short or wrong");
  }
  co_return absl::OkStatus();
}

Task<absl::Status> Workload::Replace(ShardStore& store, size_t user) {
  const ShardId id = current_[user];
  shards_[id].deleting = true;
  Task<absl::Status> deletion = store.Delete({id});
  CO_RETURN_IF_ERROR(co_await deletion);
  shards_[id].deleted = true;
  current_[user] = NewShard();
  co_return absl::OkStatus();
}

Task<absl::Status> Workload::Verify(ShardStore& store) {
  uint64_t used_bytes = 0;
  uint64_t count = 0;
  for (auto& entry : shards_) {
    const ShardId id = entry.first;
    Model& model = entry.second;
    const auto bytes = co_await ReadChecked(store, id, 0, model.sent / kPageBytes + 1);
    if (absl::IsNotFound(bytes.status())) {
      if (model.acknowledged > 0 && !model.deleting) co_return Broken(id, "it is lost");
      model = {.contents = model.contents, .deleting = model.deleting, .deleted = model.deleting};
      continue;
    }
    CO_RETURN_IF_ERROR(bytes.status());
    if (model.deleted) co_return Broken(id, "it came back after its deletion");
    if (bytes->size() < model.acknowledged ||
        !model.contents.substr(0, model.sent).starts_with(*bytes)) {
      co_return Broken(id, "it is short or wrong");
    }
    model = {model.contents, bytes->size(), bytes->size()};
    used_bytes += RoundUp(bytes->size(), kPageBytes);
    ++count;
  }
  if (store.used_bytes() != used_bytes || store.shards() != count) {
    co_return absl::DataLossError("the store miscounts its space or its shards");
  }
  co_return absl::OkStatus();
}

ShardId Workload::NewShard() {
  const ShardId id{1, shards_.size()};
  shards_[id].contents = std::string_view(bytes_).substr(Below(max_shard_bytes_), max_shard_bytes_);
  return id;
}

absl::Status Workload::Broken(ShardId id, std::string_view what) {
  broken_.Update(absl::DataLossError(fmt::format("shard {}: {}", ToString(id), what)));
  return broken_;
}

}  // namespace redfs::store

#include "tests/store/simulation.h"

#include <algorithm>
#include <cstring>

#include "base/loop.h"
#include "base/simulator.h"
#include "server/store/format.h"

namespace redfs::store {
namespace {

std::string Garbage() { return std::string(kPageBytes, '?'); }

}  // namespace

class SimulatedMachine::SimulatedDevice final : public Device {
 public:
  explicit SimulatedDevice(SimulatedMachine& machine) : machine_(machine) {}

  uint64_t capacity_pages() const override { return machine_.capacity_pages_; }
  uint64_t backed_pages() const override { return 0; }

  Task<absl::Status> Read(std::span<const DeviceIo> pieces) override {
    co_await machine_.Delay();
    while (machine_.faults.hang_reads) co_await Sleep(std::chrono::milliseconds(1));
    co_return ReadNow(pieces);
  }

  Task<absl::Status> Write(std::span<const DeviceIo> pieces) override {
    for (const DeviceIo& piece : pieces) {
      co_await machine_.Delay();
      CO_RETURN_IF_ERROR(WriteNow(piece));
    }
    co_await machine_.Delay();
    co_return EndWrite();
  }

  absl::Status Flush() override {
    const std::lock_guard lock(machine_.mutex_);
    RETURN_IF_ERROR(machine_.Take(Step::kFlush));
    if (machine_.faults.fail_flushes) return ErrnoError(EIO, "injected");
    if (machine_.faults.skip_flushes) return absl::OkStatus();
    for (auto& [page, bytes] : std::exchange(machine_.cached_pages_, {})) {
      machine_.flushed_pages_[page] = std::move(bytes);
    }
    return absl::OkStatus();
  }

  Task<absl::Status> Provision(Extent /*extent*/) override {
    co_await machine_.Delay();
    while (machine_.faults.hang_growth) co_await Sleep(std::chrono::milliseconds(1));
    if (machine_.faults.host_full) co_return NoSpaceError("injected");
    co_return absl::OkStatus();
  }

  Task<absl::Status> Trim(Extent extent) override {
    co_await machine_.Delay();
    co_return TrimNow(extent);
  }

 private:
  void CheckPiece(const DeviceIo& piece) const {
    REDFS_CHECK(reinterpret_cast<uintptr_t>(piece.bytes.data()) % kPageBytes == 0);
    REDFS_CHECK(piece.bytes.size() % kPageBytes == 0);
    REDFS_CHECK(piece.page >= kFirstDataPage);
    REDFS_CHECK(piece.page + piece.bytes.size() / kPageBytes <= capacity_pages());
  }

  absl::Status ReadNow(std::span<const DeviceIo> pieces) {
    const std::lock_guard lock(machine_.mutex_);
    RETURN_IF_ERROR(machine_.CheckPower());
    if (machine_.faults.fail_reads) return ErrnoError(EIO, "injected");
    for (const DeviceIo& piece : pieces) {
      CheckPiece(piece);
      std::memset(piece.bytes.data(), '?', piece.bytes.size());
      for (uint64_t i = 0; i < piece.bytes.size() / kPageBytes; ++i) {
        const auto owner = machine_.owners.find(piece.page + i);
        if (owner == machine_.owners.end() || owner->second.shard != piece.owner.shard ||
            owner->second.page != piece.owner.page + i) {
          return absl::DataLossError("the page has another owner");
        }
        for (const auto* pages : {&machine_.flushed_pages_, &machine_.cached_pages_}) {
          const auto found = pages->find(piece.page + i);
          if (found != pages->end()) found->second.copy(&piece.bytes[i * kPageBytes], kPageBytes);
        }
      }
    }
    return absl::OkStatus();
  }

  absl::Status WriteNow(const DeviceIo& piece) {
    CheckPiece(piece);
    const std::lock_guard lock(machine_.mutex_);
    RETURN_IF_ERROR(machine_.Take(Step::kWrite));
    for (uint64_t i = 0; i < piece.bytes.size() / kPageBytes; ++i) {
      machine_.cached_pages_[piece.page + i].assign(&piece.bytes[i * kPageBytes], kPageBytes);
      const auto [owner, is_new] = machine_.owners.try_emplace(piece.page + i);
      if (!is_new && owner->second.shard != piece.owner.shard) ++machine_.rewritten_pages;
      owner->second = piece.owner.After(i);
    }
    return absl::OkStatus();
  }

  absl::Status EndWrite() {
    const std::lock_guard lock(machine_.mutex_);
    RETURN_IF_ERROR(machine_.Take(Step::kWritten));
    if (machine_.faults.writes_to_fail == 0) return absl::OkStatus();
    --machine_.faults.writes_to_fail;
    return ErrnoError(EIO, "injected");
  }

  absl::Status TrimNow(Extent extent) {
    const std::lock_guard lock(machine_.mutex_);
    RETURN_IF_ERROR(machine_.Take(Step::kTrim));
    for (auto* pages : {&machine_.flushed_pages_, &machine_.cached_pages_}) {
      pages->erase(pages->lower_bound(extent.first), pages->lower_bound(extent.end()));
    }
    machine_.trims.push_back(extent);
    return absl::OkStatus();
  }

  SimulatedMachine& machine_;
};

class SimulatedMachine::SimulatedIndex final : public Index {
 public:
  explicit SimulatedIndex(SimulatedMachine& machine) : machine_(machine) {}

  absl::StatusOr<std::string> Get(std::string_view key) override {
    CheckMayBlock();
    const std::lock_guard lock(machine_.mutex_);
    RETURN_IF_ERROR(machine_.CheckPower());
    return Find(key);
  }

  // Misses for every other key, always the same ones.
  std::optional<std::string> GetFromMemory(std::string_view key) override {
    const std::lock_guard lock(machine_.mutex_);
    if (key.back() % 2 == 0) return std::nullopt;
    return Find(key);
  }

  absl::Status ScanFrom(std::string_view prefix, std::string_view from,
                        const Visitor& visit) override {
    const std::lock_guard lock(machine_.mutex_);
    for (const auto& [key, value] : machine_.records_) {
      if (key.starts_with(prefix) && key >= from) RETURN_IF_ERROR(visit(key, value));
    }
    return absl::OkStatus();
  }

  absl::Status Commit(const IndexBatch& batch) override {
    CheckMayBlock();
    const std::lock_guard lock(machine_.mutex_);
    RETURN_IF_ERROR(machine_.Take(Step::kCommit));
    for (const auto& [key, value] : batch) {
      if (value) {
        machine_.records_[key] = *value;
      } else {
        machine_.records_.erase(key);
      }
    }
    return machine_.Take(Step::kCommitted);
  }

 private:
  // Under a Simulator, workers' calls run on the loop's thread too.
  void CheckMayBlock() const {
    REDFS_CHECK(Simulator::current || std::this_thread::get_id() != machine_.loop_thread_);
  }

  std::string Find(std::string_view key) const {
    const auto found = machine_.records_.find(key);
    return found == machine_.records_.end() ? "" : found->second;
  }

  SimulatedMachine& machine_;
};

SimulatedMachine::SimulatedMachine(uint64_t data_pages, uint64_t seed)
    : random_(seed), capacity_pages_(kFirstDataPage + data_pages) {}

std::unique_ptr<Device> SimulatedMachine::NewDevice() {
  return std::make_unique<SimulatedDevice>(*this);
}

std::unique_ptr<Index> SimulatedMachine::NewIndex() {
  return std::make_unique<SimulatedIndex>(*this);
}

void SimulatedMachine::CutPowerAfter(uint64_t steps) {
  const std::lock_guard lock(mutex_);
  steps_left_ = steps;
}

std::optional<SimulatedMachine::Step> SimulatedMachine::Restart() {
  const std::lock_guard lock(mutex_);
  for (auto& [page, bytes] : std::exchange(cached_pages_, {})) {
    const uint64_t fate = random_() % 3;
    if (fate == 0) flushed_pages_[page] = std::move(bytes);
    if (fate == 1) flushed_pages_[page] = Garbage();
  }
  steps_left_.reset();
  return std::exchange(cut_at_, std::nullopt);
}

size_t SimulatedMachine::CountKeys(std::string_view prefix) {
  const std::lock_guard lock(mutex_);
  return std::ranges::count_if(
      records_, [&](const auto& record) { return record.first.starts_with(prefix); });
}

absl::Status SimulatedMachine::Take(Step step) {
  if (!cut_at_ && steps_left_ && (*steps_left_)-- == 0) cut_at_ = step;
  if (!cut_at_ && cuts_power && cuts_power(step)) cut_at_ = step;
  return CheckPower();
}

absl::Status SimulatedMachine::CheckPower() const {
  return cut_at_ ? absl::AbortedError("simulated power cut") : absl::OkStatus();
}

Task<> SimulatedMachine::Delay() {
  std::unique_lock lock(mutex_);
  const uint64_t turns = random_() % 16 == 0 ? random_() % 64 : random_() % 3;
  lock.unlock();
  for (uint64_t i = 0; i < turns; ++i) co_await Yield();
}

}  // namespace redfs::store

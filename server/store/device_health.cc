#include "server/store/device_health.h"

#include "base/log.h"

namespace redfs::store {
namespace {

constexpr uint64_t kTicksPerHangLimit = 10;

bool IsGone(const absl::Status& status) { return ErrnoOf(status) == ENODEV; }

}  // namespace

class DeviceHealth::WatchedDevice final : public Device {
 public:
  WatchedDevice(DeviceHealth& health, std::unique_ptr<Device> device)
      : health_(health), device_(std::move(device)) {}

  uint64_t capacity_pages() const override { return device_->capacity_pages(); }
  uint64_t backed_pages() const override { return device_->backed_pages(); }
  HostDisk host_disk() const override { return device_->host_disk(); }

  Task<absl::Status> Read(std::span<const DeviceIo> pieces) override {
    const Operation operation(health_);
    absl::Status status = co_await device_->Read(pieces);
    if (!pieces.empty()) health_.NoteRead(pieces.front().page, status);
    co_return status;
  }

  Task<absl::Status> Write(std::span<const DeviceIo> pieces) override {
    const Operation operation(health_);
    absl::Status status = co_await device_->Write(pieces);
    if (!pieces.empty()) health_.NoteWrite(status);
    co_return status;
  }

  absl::Status Flush() override { return device_->Flush(); }
  Task<absl::Status> Provision(Extent extent) override { return Time(device_->Provision(extent)); }
  Task<absl::Status> Trim(Extent extent) override { return Time(device_->Trim(extent)); }

 private:
  // Appends that need space queue behind these calls, and so start no IO that would show a hang.
  Task<absl::Status> Time(Task<absl::Status> call) {
    const Operation operation(health_);
    absl::Status status = co_await call;
    co_return status;
  }

  DeviceHealth& health_;
  const std::unique_ptr<Device> device_;
};

DeviceHealth::Operation::Operation(DeviceHealth& health)
    : health_(health), entry_(health.started_at_.insert(health.started_at_.end(), health.ticks_)) {
  if (!health_.timer_.is_set()) health_.Tick();
}

DeviceHealth::Operation::~Operation() {
  health_.started_at_.erase(entry_);
  if (health_.hang_.ok() || health_.IsOverdue()) return;
  health_.hang_ = absl::OkStatus();
  LogInfo("the device that hung answers again");
}

std::unique_ptr<Device> DeviceHealth::Watch(std::unique_ptr<Device> device) {
  return std::make_unique<WatchedDevice>(*this, std::move(device));
}

void DeviceHealth::Fail(const absl::Status& cause) {
  if (!failure_.ok()) return;
  // Not ENOSPC, whatever the cause: freeing space will not help, so writers must go elsewhere.
  failure_ = WithErrno(cause, EIO);
  LogError("{}; the device is read-only until this node is restarted", cause);
}

void DeviceHealth::NoteRead(uint64_t page, const absl::Status& status) {
  if (status.ok()) {
    if (!unreadable_.empty()) unreadable_.clear();
  } else if (failure_.ok() && !absl::IsDataLoss(status)) {  // A drive that checks pages is alive.
    unreadable_.insert(page);
    if (unreadable_.size() >= kMaxUnreadablePlaces || IsGone(status)) Fail(status);
  }
}

void DeviceHealth::NoteWrite(const absl::Status& status) {
  if (status.ok()) {
    failed_writes_ = 0;
  } else if (failure_.ok() && ErrnoOf(status) != ENOSPC) {
    if (++failed_writes_ >= kMaxFailedWrites || IsGone(status)) Fail(status);
  }
}

bool DeviceHealth::IsOverdue() const {
  return !started_at_.empty() && ticks_ - started_at_.front() > kTicksPerHangLimit;
}

void DeviceHealth::Tick() {
  if (started_at_.empty()) return;
  ++ticks_;
  if (hang_.ok() && IsOverdue()) {
    const double seconds = std::chrono::duration<double>(hang_limit_).count();
    hang_ = WithErrno(
        absl::DeadlineExceededError(fmt::format("the device has hung for over {:g} s", seconds)),
        EIO);
    LogError("{}", hang_);
  }
  timer_.Set(hang_limit_ / kTicksPerHangLimit, [this] { Tick(); });
}

}  // namespace redfs::store

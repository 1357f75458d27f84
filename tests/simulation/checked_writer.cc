#include "tests/simulation/checked_writer.h"

#include <sys/stat.h>

#include <algorithm>
#include <array>

#include "tests/support/support.h"

namespace redfs::simulation {
namespace {

constexpr uint64_t kMaxFileSize = 768 * kKiB;
// Inline, a redo's worth, a few stripes, and enough for a node's direct path.
constexpr std::array<uint64_t, 6> kWriteLimits = {200,       3 * kKiB,  10 * kKiB,
                                                  10 * kKiB, 70 * kKiB, 600 * kKiB};

template <typename T>
Task<absl::Status> StatusOf(Task<absl::StatusOr<T>> call) {
  const absl::StatusOr<T> result = co_await call;
  co_return result.status();
}

// Drawing each byte would take most of the simulation's time.
std::string_view SomeBytes(Dice& dice, size_t size) {
  static const std::string noise = testing::RandomBytes(4 * kMiB, 0);
  return std::string_view(noise).substr(dice.Below(noise.size() - size), size);
}

Task<absl::StatusOr<std::string>> ReadWhole(FileHandle& file) {
  std::string contents;
  while (true) {
    CO_ASSIGN_OR_RETURN(const BufferList views, co_await file.Read(contents.size(), kMiB));
    for (const Buffer& view : views) contents += view.view();
    if (TotalSize(views) < kMiB) co_return contents;
  }
}

}  // namespace

Task<absl::Status> CheckedWriter::Acknowledge(State next, Task<absl::Status> call) {
  history_.push_back(std::move(next));
  CO_RETURN_IF_ERROR(co_await call);
  history_.erase(history_.begin(), history_.end() - 1);
  co_return absl::OkStatus();
}

Task<absl::Status> CheckedWriter::Run(FileSystem& fs, int calls, std::function<bool()> goes_on) {
  for (; calls > 0 && goes_on(); --calls) {
    CO_RETURN_IF_ERROR(co_await Step(fs));
    // A long pause lets the routine commit come.
    const std::chrono::microseconds pause(dice_.Below(dice_.OneIn(15) ? 1'500'000 : 3000));
    co_await Sleep(pause);
  }
  co_return absl::OkStatus();
}

Task<absl::Status> CheckedWriter::Step(FileSystem& fs) {
  if (now().name.empty()) {
    State empty{names_[0]};
    co_return co_await Acknowledge(std::move(empty), Create(fs));
  }
  if (!file_) {
    const OpenMode mode{.read = true, .write = true};
    CO_ASSIGN_OR_RETURN(file_, co_await fs.Open(inode_, mode));
  }
  const uint64_t size = now().contents.size();
  const uint64_t roll = dice_.Below(100);
  if (size > kMaxFileSize || roll < 3) co_return co_await Truncate(fs);
  if (roll < 33) co_return co_await Write(size);
  if (roll < 55) co_return co_await Write(dice_.Below(size + (5 * kKiB)));
  if (roll < 83) co_return co_await Acknowledge(now(), file_->Sync());
  if (roll < 89) co_return co_await Close();
  if (roll < 91) co_return co_await Delete(fs);
  if (roll < 96) {
    State next{names_[now().name == names_[0] ? 1 : 0], now().contents};
    Task<absl::Status> rename = fs.Rename({kRootInode, now().name, kRootInode, next.name});
    co_return co_await Acknowledge(std::move(next), std::move(rename));
  }
  CO_ASSIGN_OR_RETURN(const std::string contents, co_await ReadWhole(*file_));
  if (contents == now().contents) co_return absl::OkStatus();
  co_return absl::DataLossError(now().name + " does not read as it was just written");
}

Task<absl::Status> CheckedWriter::Create(FileSystem& fs) {
  const NewInode file{.mode = S_IFREG | 0644, .delegate = true};
  CO_ASSIGN_OR_RETURN(const InodeView view,
                      co_await fs.names().Create(kRootInode, names_[0], file));
  inode_ = view.attributes.inode;
  co_return absl::OkStatus();
}

Task<absl::Status> CheckedWriter::Write(uint64_t offset) {
  const uint64_t limit = kWriteLimits[dice_.Below(kWriteLimits.size())];
  const std::string_view bytes = SomeBytes(dice_, dice_.Between(1, limit));
  State next = now();
  next.contents.resize(std::max(next.contents.size(), offset + bytes.size()));
  next.contents.replace(offset, bytes.size(), bytes);
  history_.push_back(std::move(next));
  return StatusOf(file_->Write(offset, Buffer::CopyOf(bytes)));
}

Task<absl::Status> CheckedWriter::Truncate(FileSystem& fs) {
  State next = now();
  const uint64_t size = dice_.Below(std::min(next.contents.size() + kPageBytes, kMaxFileSize));
  next.contents.resize(size);
  return Acknowledge(std::move(next), StatusOf(fs.SetAttributes(inode_, size, {})));
}

Task<absl::Status> CheckedWriter::Close() {
  const std::shared_ptr<FileHandle> file = std::move(file_);
  if (!file) co_return absl::OkStatus();
  co_return co_await Acknowledge(now(), file->Flush());
}

Task<absl::Status> CheckedWriter::Delete(FileSystem& fs) {
  CO_RETURN_IF_ERROR(co_await Close());
  if (now().name.empty()) co_return absl::OkStatus();
  Task<absl::Status> unlink = fs.names().Unlink(kRootInode, now().name);
  State none;
  co_return co_await Acknowledge(std::move(none), std::move(unlink));
}

Task<absl::Status> CheckedWriter::Verify(FileSystem& fs) {
  State found;
  for (const std::string& name : names_) {
    const absl::StatusOr<InodeView> view = co_await fs.names().Lookup(kRootInode, name);
    if (ErrnoOf(view.status()) == ENOENT) continue;
    CO_RETURN_IF_ERROR(view.status());
    if (!found.name.empty()) co_return absl::DataLossError(name + " has two names");
    found.name = name;
    inode_ = view->attributes.inode;
    const OpenMode mode{.read = true};
    CO_ASSIGN_OR_RETURN(const std::shared_ptr<FileHandle> file, co_await fs.Open(inode_, mode));
    CO_ASSIGN_OR_RETURN(found.contents, co_await ReadWhole(*file));
  }
  if (std::ranges::find(history_, found) == history_.end()) {
    std::string allowed;
    for (const State& state : history_) {
      allowed += fmt::format(" '{}' of {} bytes;", state.name, state.contents.size());
    }
    co_return absl::DataLossError(fmt::format("found '{}' of {} bytes, which equals none of:{}",
                                              found.name, found.contents.size(), allowed));
  }
  history_.assign(1, found);
  co_return absl::OkStatus();
}

}  // namespace redfs::simulation

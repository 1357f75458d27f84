// Small files, locks and the mount table. The calls block.
#pragma once

#include <sys/types.h>

#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "base/fd.h"
#include "base/status.h"

namespace redfs {

// open(2), with O_CLOEXEC. The error names the path.
absl::StatusOr<Fd> OpenFile(const std::string& path, int flags, mode_t mode = 0644);

absl::Status WriteAll(const Fd& file, std::string_view text);

// Reads to the end, but refuses more than 1 MiB.
absl::StatusOr<std::string> ReadRest(const Fd& file);
absl::StatusOr<std::string> ReadSmallFile(const std::string& path);

// Atomic and durable. It goes through a file with kUnfinishedSuffix added to its name.
inline constexpr const char* kUnfinishedSuffix = ".new";
absl::Status ReplaceFile(const std::string& path, std::string_view text, mode_t mode = 0644);

// Takes a POSIX lock, F_RDLCK or F_WRLCK, without waiting. It lasts until the process ends or
// closes any descriptor of the file.
bool TryLock(const Fd& file, short type);

// Another process that holds a POSIX lock on the file: 0 if it is outside our pid namespace.
// Unlike a pid that is read from a file, this cannot name a stranger.
absl::StatusOr<std::optional<pid_t>> LockHolder(const std::string& path);

struct MountEntry {
  std::string source;
  std::string path;
};

std::vector<MountEntry> ListRedfsMounts();

}  // namespace redfs

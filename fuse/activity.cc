#include "fuse/activity.h"

#include <unistd.h>

#include <algorithm>
#include <fstream>
#include <iomanip>
#include <sstream>

namespace redfs::fuse {
namespace {

constexpr size_t kWatchersPerUser = 8;
constexpr size_t kMaxTracked = 2048;  // Files, and threads. A full table drops its quieter half.
constexpr size_t kMaxShown = 100;

uid_t Audience(uid_t user) { return user == geteuid() ? 0 : user; }

template <typename Table>
auto Busiest(const Table& table, size_t count) {
  std::vector<std::pair<typename Table::key_type, typename Table::mapped_type>> rows(table.begin(),
                                                                                     table.end());
  std::ranges::sort(rows, std::greater(), [](const auto& row) {
    return row.second.read_bytes + row.second.written_bytes;
  });
  rows.resize(std::min(count, rows.size()));
  return rows;
}

// Returns whether it dropped anything.
template <typename Table>
bool MakeRoom(Table& table) {
  if (table.size() < kMaxTracked) return false;
  const auto kept = Busiest(table, kMaxTracked / 2);
  table = Table(kept.begin(), kept.end());
  return true;
}

}  // namespace

// Read now, since the process may have gone by the time that it is shown.
Activity::Process Activity::ProcessOf(const Caller& caller) {
  Process process = {.pid = caller.pid, .user = caller.uid};
  std::ifstream status(fmt::format("/proc/{}/status", caller.pid));
  for (std::string line; std::getline(status, line);) {
    if (!line.starts_with("Tgid:")) continue;
    std::istringstream(line.substr(line.find(':') + 1)) >> process.pid;
    std::ifstream name(fmt::format("/proc/{}/comm", process.pid));
    std::getline(name, process.name);
    break;
  }
  return process;
}

void Activity::Record(const Caller& caller, InodeId inode, Direction direction, uint64_t bytes) {
  const auto add = [&](Usage& usage) {
    (direction == Direction::kRead ? usage.read_bytes : usage.written_bytes) += bytes;
    ++usage.requests;
  };
  const auto tell = [&](uid_t audience) {
    const auto [first, last] = watchers_.equal_range(audience);
    for (auto entry = first; entry != last; ++entry) {
      Watcher& watcher = entry->second;
      MakeRoom(watcher.files);
      if (MakeRoom(watcher.threads)) {
        absl::erase_if(watcher.process_of_thread,
                       [&](const auto& thread) { return !watcher.threads.contains(thread.first); });
      }
      add(watcher.files[inode]);
      const auto [thread, is_new] = watcher.threads.try_emplace(caller.pid);
      add(thread->second);
      if (is_new) watcher.process_of_thread[caller.pid] = ProcessOf(caller);
    }
  };
  tell(0);
  if (caller.uid != 0) tell(caller.uid);
}

absl::StatusOr<std::string> Activity::Take(OpenId open, uid_t user) {
  const uid_t audience = Audience(user);
  const auto [first, last] = watchers_.equal_range(audience);
  auto entry = std::find_if(first, last, [&](const auto& it) { return it.second.open == open; });
  if (entry == last) {
    if (watchers_.count(audience) >= kWatchersPerUser) return ErrnoError(EBUSY);
    entry = watchers_.emplace(audience, Watcher{.open = open});
  }
  const Watcher seen = std::exchange(entry->second, {.open = open});

  std::map<pid_t, Usage> processes;
  std::map<pid_t, const Process*> identities;
  for (const auto& [thread, usage] : seen.threads) {
    const Process& process = seen.process_of_thread.at(thread);
    identities[process.pid] = &process;
    Usage& sum = processes[process.pid];
    sum.read_bytes += usage.read_bytes;
    sum.written_bytes += usage.written_bytes;
    sum.requests += usage.requests;
  }

  std::ostringstream text;
  const auto begin_line = [&text](const char* kind, uint64_t id, const Usage& usage) {
    text << fmt::format("{} {} {} {} {}", kind, id, usage.read_bytes, usage.written_bytes,
                        usage.requests);
  };
  for (const auto& [inode, usage] : Busiest(seen.files, kMaxShown)) {
    entry->second.shown.push_back(inode);
    begin_line("file", Raw(inode), usage);
    text << '\n';
  }
  for (const auto& [pid, usage] : Busiest(processes, kMaxShown)) {
    begin_line("process", pid, usage);
    text << ' ' << identities[pid]->user << ' ' << std::quoted(identities[pid]->name) << '\n';
  }
  return text.str();
}

void Activity::Release(OpenId open) {
  std::erase_if(watchers_, [open](const auto& entry) { return entry.second.open == open; });
}

bool Activity::WasShown(InodeId inode, uid_t user) const {
  const auto [first, last] = watchers_.equal_range(Audience(user));
  return std::any_of(first, last, [inode](const auto& entry) {
    return std::ranges::count(entry.second.shown, inode) > 0;
  });
}

}  // namespace redfs::fuse

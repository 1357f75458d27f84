// redfs top: what a mount is doing, live.

#include <pwd.h>
#include <sys/ioctl.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cmath>
#include <numeric>
#include <span>
#include <thread>

#include "cli/json.h"
#include "cli/subcommands.h"
#include "cli/values.h"
#include "fuse/inspect.h"

namespace redfs {
namespace {

constexpr size_t kDefaultRows = 10;
constexpr size_t kFixedLines = 17;  // Of a frame, besides its files and processes.

// A kind of request, by its histogram and the counters of its bytes.
struct RequestKind {
  const char* name;
  const char* histogram;
  std::array<const char*, 2> byte_counters = {};
};

constexpr auto kRequestKinds = std::to_array<RequestKind>({
    {"read", "fuse_read_seconds", {"fuse_direct_read_bytes_total", "fuse_cache_fill_bytes_total"}},
    {"write", "fuse_write_seconds", {"fuse_written_bytes_total"}},
    {"fsync", "fuse_sync_seconds"},
    {"ring read", "usrbio_read_seconds", {"usrbio_read_bytes_total"}},
    {"ring write", "usrbio_write_seconds", {"usrbio_written_bytes_total"}},
    {"metadata", "meta_client_call_seconds"},
});

struct Cache {
  const char* name;
  const char* hits;
  const char* misses;
};

constexpr auto kCaches = std::to_array<Cache>({
    {"readahead", "readahead_hits_total", "readahead_misses_total"},
    {"metadata", "meta_client_cache_hits_total", "meta_client_cache_misses_total"},
});

struct Requests {
  uint64_t count = 0;
  uint64_t bytes = 0;
  double mean_seconds = 0;
  double p99_seconds = 0;  // The limit of the bucket that holds the 99th percentile.
};

// What happened between two looks at a mount.
struct Frame {
  uint64_t Growth(const char* counter) const {
    const auto value = [counter](const MountActivity& activity) -> uint64_t {
      const auto found = activity.report.counters.find(counter);
      return found == activity.report.counters.end() ? 0 : found->second;
    };
    return value(now) - value(before);
  }

  Requests Of(const RequestKind& kind) const {
    Requests requests;
    for (const char* counter : kind.byte_counters) {
      if (counter != nullptr) requests.bytes += Growth(counter);
    }
    if (!now.report.latencies.contains(kind.histogram)) return requests;
    Histogram::Values values = now.report.latencies.at(kind.histogram);
    const Histogram::Values& earlier = before.report.latencies.at(kind.histogram);
    std::ranges::transform(values.counts, earlier.counts, values.counts.begin(), std::minus());
    std::partial_sum(values.counts.begin(), values.counts.end(), values.counts.begin());
    requests.count = values.counts.back();
    if (requests.count == 0) return requests;
    const auto nanoseconds = values.total_nanoseconds - earlier.total_nanoseconds;
    requests.mean_seconds =
        static_cast<double>(nanoseconds) / 1e9 / static_cast<double>(requests.count);
    const uint64_t rank = requests.count - requests.count / 100;
    const auto bucket = std::ranges::lower_bound(values.counts, rank) - values.counts.begin();
    requests.p99_seconds = static_cast<double>(uint64_t{1} << bucket) / 1e6;
    return requests;
  }

  uint64_t PerSecond(uint64_t amount) const {
    return std::llround(static_cast<double>(amount) / seconds);
  }
  std::string Rate(uint64_t bytes) const { return FormatSize(PerSecond(bytes)) + "/s"; }

  const MountActivity& before;
  const MountActivity& now;
  double seconds;
  std::span<const MountActivity::File> files;
  std::vector<std::optional<std::string>> paths;  // Of the files.
  std::span<const MountActivity::Process> processes;
};

std::string FormatLatency(double seconds) {
  if (seconds == 0) return "-";
  if (seconds < 1e-3) return fmt::format("{:.0f} us", seconds * 1e6);
  return seconds < 1 ? fmt::format("{:.1f} ms", seconds * 1e3) : fmt::format("{:.1f} s", seconds);
}

std::string UserName(uid_t user) {
  passwd entry = {};
  passwd* found = nullptr;
  std::array<char, 4096> storage = {};
  getpwuid_r(user, &entry, storage.data(), storage.size(), &found);
  return found != nullptr ? found->pw_name : std::to_string(user);
}

void PrintAsText(const std::string& path, const Frame& frame) {
  fmt::print("{}, daemon {}, last {:.1f} s\n\n", Printable(path), frame.now.report.pid,
             frame.seconds);
  constexpr const char* kRequestRow = "{:<11} {:>13} {:>11} {:>10} {:>10}\n";
  fmt::print(kRequestRow, "", "THROUGHPUT", "REQUESTS/s", "MEAN", "99% WITHIN");
  for (const RequestKind& kind : kRequestKinds) {
    const Requests requests = frame.Of(kind);
    fmt::print(kRequestRow, kind.name,
               kind.byte_counters[0] != nullptr ? frame.Rate(requests.bytes) : "",
               frame.PerSecond(requests.count), FormatLatency(requests.mean_seconds),
               FormatLatency(requests.p99_seconds));
  }
  fmt::print("\nCache hits:");
  for (const Cache& cache : kCaches) {
    const uint64_t hits = frame.Growth(cache.hits);
    const uint64_t all = hits + frame.Growth(cache.misses);
    fmt::print("  {} {}", cache.name, all == 0 ? "-" : fmt::format("{}%", hits * 100 / all));
  }

  const auto row = [](const auto& read, const auto& write, const auto& requests,
                      const std::string& who) {
    fmt::print("{:>13} {:>13} {:>11}  {}\n", read, write, requests, who);
  };
  const auto usage_row = [&](const MountActivity::Usage& usage, const std::string& who) {
    row(frame.Rate(usage.read_bytes), frame.Rate(usage.written_bytes),
        frame.PerSecond(usage.requests), who);
  };
  fmt::print("\n\n");
  row("READ", "WRITE", "REQUESTS/s", "FILE");
  for (size_t i = 0; i < frame.files.size(); ++i) {
    usage_row(frame.files[i].usage, frame.paths[i]
                                        ? Printable(*frame.paths[i])
                                        : fmt::format("(inode {})", Raw(frame.files[i].inode)));
  }
  fmt::print("\n");
  constexpr const char* kProcess = "{:<8} {:<12} {}";
  row("READ", "WRITE", "REQUESTS/s", fmt::format(kProcess, "PID", "USER", "COMMAND"));
  for (const MountActivity::Process& process : frame.processes) {
    usage_row(process.usage, fmt::format(kProcess, process.pid, UserName(process.user),
                                         process.pid == 0 ? "(unknown)" : Printable(process.name)));
  }
}

JsonObject UsageAsJson(const MountActivity::Usage& usage) {
  return JsonObject{{"read_bytes", JsonInteger(usage.read_bytes)},
                    {"written_bytes", JsonInteger(usage.written_bytes)},
                    {"requests", JsonInteger(usage.requests)}};
}

void PrintAsJson(const Frame& frame) {
  JsonObject kinds;
  for (const RequestKind& kind : kRequestKinds) {
    const Requests requests = frame.Of(kind);
    kinds.insert(kind.name, JsonObject{{"count", JsonInteger(requests.count)},
                                       {"bytes", JsonInteger(requests.bytes)},
                                       {"mean_seconds", requests.mean_seconds},
                                       {"p99_seconds", requests.p99_seconds}});
  }
  JsonObject caches;
  for (const Cache& cache : kCaches) {
    caches.insert(cache.name, JsonObject{{"hits", JsonInteger(frame.Growth(cache.hits))},
                                         {"misses", JsonInteger(frame.Growth(cache.misses))}});
  }
  JsonArray files;
  for (size_t i = 0; i < frame.files.size(); ++i) {
    JsonObject file = UsageAsJson(frame.files[i].usage);
    file.insert("inode", JsonInteger(Raw(frame.files[i].inode)));
    if (frame.paths[i]) file.insert("path", Printable(*frame.paths[i]));
    files.push_back(std::move(file));
  }
  JsonArray processes;
  for (const MountActivity::Process& process : frame.processes) {
    JsonObject object = UsageAsJson(process.usage);
    object.insert("pid", process.pid);
    object.insert("uid", process.user);
    object.insert("name", Printable(process.name));
    processes.push_back(std::move(object));
  }
  PrintJson(JsonObject{{"seconds", frame.seconds},
                       {"requests", std::move(kinds)},
                       {"caches", std::move(caches)},
                       {"files", std::move(files)},
                       {"processes", std::move(processes)}});
}

// Of each table.
size_t RowsThatFit() {
  winsize window = {};
  if (ioctl(STDOUT_FILENO, TIOCGWINSZ, &window) != 0 || window.ws_row == 0) return kDefaultRows;
  return (std::max<size_t>(window.ws_row, kFixedLines + 2) - kFixedLines) / 2;
}

struct TopCommand {
  std::string path;
  std::string interval = "1";
  std::optional<std::string> count;
  bool json = false;

  void Show(const MountWatch& watch, Frame frame, bool live) const {
    const size_t rows = json ? SIZE_MAX : RowsThatFit();
    const MountActivity& now = frame.now;
    frame.files = std::span(now.files).first(std::min(rows, now.files.size()));
    frame.processes = std::span(now.processes).first(std::min(rows, now.processes.size()));
    for (const MountActivity::File& file : frame.files) {
      frame.paths.push_back(watch.PathOf(file.inode));
    }
    if (json) return PrintAsJson(frame);
    if (live) fmt::print("\x1b[H\x1b[J");  // Clears the screen.
    PrintAsText(path, frame);
    if (!live) fmt::print("\n");
  }

  absl::Status Run() const {
    const absl::StatusOr<Duration> period = ParseDuration(interval);
    RETURN_IF_ERROR(Annotate(period.status(), "--interval"));
    const bool live = isatty(STDOUT_FILENO) == 1 && !json;
    const auto frames = count ? ParseCount(*count, 1, UINT32_MAX) : live ? UINT32_MAX : 1;
    RETURN_IF_ERROR(Annotate(frames.status(), "--count"));

    ASSIGN_OR_RETURN(const MountWatch watch, MountWatch::Open(path));
    ASSIGN_OR_RETURN(MountActivity before, watch.Take());
    Instant taken_at = Clock::now();
    for (uint32_t shown = 0; shown < *frames; ++shown) {
      std::this_thread::sleep_until(taken_at + *period);
      ASSIGN_OR_RETURN(MountActivity now, watch.Take());
      const Instant earlier = std::exchange(taken_at, Clock::now());
      Show(watch, {before, now, std::chrono::duration<double>(taken_at - earlier).count()}, live);
      if (fflush(stdout) != 0) return ErrnoError(errno, "standard output");
      before = std::move(now);
    }
    return absl::OkStatus();
  }
};

}  // namespace

void AddTop(CommandLine& program) {
  CommandLine& line = program.AddSubcommand(
      "top", "Show a mount's throughput, latency, and busiest files and processes",
      R"(Root sees every user's files and processes; others see their own.

Examples:
  redfs top /mnt
  redfs top /mnt --interval 10 --json)");
  auto& top = line.Bind<TopCommand>();
  line.AddPositional("MOUNT", &top.path, "A folder on a RedFS mount; files below it are named");
  line.AddOption("-d,--interval", "TIME", &top.interval, "Time between updates");
  line.AddOption("-n,--count", "N", &top.count, "Updates (default: endless on a terminal, else 1)");
  line.AddJsonFlag(&top.json);
}

}  // namespace redfs

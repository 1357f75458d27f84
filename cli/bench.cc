// redfs bench: the same loads through FUSE and through rings, side by side.

#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <csignal>
#include <cstdio>
#include <filesystem>
#include <future>
#include <limits>

#include "base/random.h"
#include "cli/bench_load.h"
#include "cli/commands.h"
#include "cli/json.h"
#include "cli/values.h"
#include "usrbio/lib/connection.h"

namespace redfs {
namespace {

using bench::Interface;
using bench::Load;
using bench::Measurement;
using bench::Pattern;

struct Kind {
  std::string_view name;
  Pattern pattern;
  bool write;
  uint64_t block_bytes;
};

constexpr uint64_t kSmallFileBytes = 108 * kKiB;  // About a photograph in a training set.
constexpr auto kKinds = std::to_array<Kind>({
    {"seq-write", Pattern::kSequential, true, kMiB},
    {"seq-read", Pattern::kSequential, false, kMiB},
    {"rand-write-4k", Pattern::kRandom, true, 4 * kKiB},
    {"rand-read-4k", Pattern::kRandom, false, 4 * kKiB},
    {"rand-read-128k", Pattern::kRandom, false, 128 * kKiB},
    {"small-write", Pattern::kWholeFiles, true, kSmallFileBytes},
    {"small-read", Pattern::kWholeFiles, false, kSmallFileBytes},
});

constexpr uint64_t kMaxRingBytes = 16 * kMiB;  // In flight, whatever the depth.
constexpr uint32_t kMaxJobs = 256;
constexpr uint32_t kMaxFiles = 10'000'000;
constexpr auto kProgressInterval = std::chrono::seconds(1);

bench::Progress progress;

std::string_view NameOf(Interface interface) {
  return interface == Interface::kFuse ? "fuse" : "ring";
}

double Seconds(Duration duration) { return std::chrono::duration<double>(duration).count(); }

struct Plan {
  std::string folder;  // For the benchmark's own files. Empty if it reads `file`.
  std::string file;
  std::vector<Kind> kinds;
  std::vector<Interface> interfaces;
  uint64_t file_bytes = 0;
  Duration time_limit{};
  uint32_t files = 0;
  uint32_t jobs = 0;
  uint32_t depth = 0;
};

absl::Status ChooseLoads(const BenchCommand& command, Plan& plan) {
  const auto fits = [&](const Kind& kind) {
    return plan.file.empty() || (!kind.write && kind.pattern != Pattern::kWholeFiles);
  };
  if (command.loads.empty()) std::ranges::copy_if(kKinds, std::back_inserter(plan.kinds), fits);
  for (const std::string& name : command.loads) {
    const auto* kind = std::ranges::find_if(kKinds, [&](const Kind& known) {
      return NormalizeName(known.name) == NormalizeName(name);
    });
    if (kind == kKinds.end()) {
      std::string names;
      for (const Kind& known : kKinds) names += fmt::format(" {}", known.name);
      return BadInput("no load is called '{}'; the loads are:{}", name, names);
    }
    if (!fits(*kind)) return BadInput("{} needs a folder, but {} is a file", name, plan.file);
    plan.kinds.push_back(*kind);
  }
  for (const Interface interface : {Interface::kFuse, Interface::kRing}) {
    if (command.through.empty() || NormalizeName(command.through) == NameOf(interface)) {
      plan.interfaces.push_back(interface);
    }
  }
  if (plan.interfaces.empty())
    return BadInput("--through is fuse or ring, not {}", command.through);
  return absl::OkStatus();
}

absl::StatusOr<Plan> MakePlan(const BenchCommand& command) {
  Plan plan;
  ASSIGN_OR_RETURN(plan.file_bytes, ParseSize(command.size, kMiB));
  ASSIGN_OR_RETURN(plan.time_limit, ParseDuration(command.time));
  ASSIGN_OR_RETURN(plan.files, ParseCount(command.files, 1, kMaxFiles));
  ASSIGN_OR_RETURN(plan.jobs, ParseCount(command.jobs, 1, kMaxJobs));
  ASSIGN_OR_RETURN(plan.depth, ParseCount(command.depth, 1, usrbio::kMaxRingEntries));
  std::shared_ptr<job::Connection> connection;
  if (const int error = job::Connection::Open(command.path.c_str(), connection)) {
    return BadInput("{}: {}", command.path, job::Explain(-error));
  }
  if (std::filesystem::is_regular_file(command.path)) {
    plan.file = command.path;
    plan.file_bytes = std::filesystem::file_size(plan.file);
    if (plan.file_bytes < kMiB) return BadInput("{} must hold 1 MiB or more", plan.file);
  } else {
    plan.folder = fmt::format("{}/redfs-bench-{:016x}", command.path, RandomId());
  }
  plan.file_bytes = RoundDown(plan.file_bytes, kMiB);
  RETURN_IF_ERROR(ChooseLoads(command, plan));
  return plan;
}

class Benchmark {
 public:
  Benchmark(const Plan& plan, bool json) : plan_(plan), json_(json) {}

  absl::Status Run() {
    if (!json_) {
      fmt::print("{:<16}{:<8}{:>9}{:>10}{:>12}{:>10}{:>10}{:>10}\n", "load", "through", "in flight",
                 "MiB/s", "requests/s", "p50 us", "p99 us", "p99.9 us");
    }
    for (const Kind& kind : plan_.kinds) {
      for (const Interface interface : plan_.interfaces) {
        RETURN_IF_ERROR(kind.write ? MeasureWrite(kind, interface) : MeasureRead(kind, interface));
      }
    }
    if (json_) {
      PrintJson(JsonObject{{"file_bytes", JsonInteger(plan_.file_bytes)},
                           {"checked", plan_.file.empty()},
                           {"results", std::move(results_)}});
    } else {
      fmt::print("{}\n", plan_.file.empty() ? "Every byte was checked."
                                            : "The bytes of an existing file are not checked.");
    }
    return absl::OkStatus();
  }

 private:
  Load Describe(const Kind& kind, Interface interface, std::string path) const {
    Load load = {.interface = interface,
                 .pattern = kind.pattern,
                 .write = kind.write,
                 .path = std::move(path),
                 .file_bytes = plan_.file_bytes,
                 .block_bytes = kind.block_bytes,
                 .requests = plan_.file_bytes / kind.block_bytes};
    if (plan_.file.empty()) load.seed = seed_;
    if (kind.pattern == Pattern::kWholeFiles) {
      load.requests = plan_.files;
      load.threads = plan_.jobs;
    } else if (kind.pattern == Pattern::kRandom) {
      if (!kind.write) load.requests = std::numeric_limits<int64_t>::max();
      load.time_limit = plan_.time_limit;
      if (interface == Interface::kFuse) load.threads = plan_.jobs;
    }
    if (interface == Interface::kRing) {
      const uint64_t in_flight = std::min<uint64_t>(plan_.depth, kMaxRingBytes / kind.block_bytes);
      load.depth = DivideUp(in_flight, load.threads);
    }
    return load;
  }

  // What was written is read back through the other interface, off the clock.
  absl::Status MeasureWrite(Kind kind, Interface interface) {
    const std::string path = plan_.folder + "/written";
    if (kind.pattern == Pattern::kWholeFiles) std::filesystem::create_directory(path);
    const Load load = Describe(kind, interface, path);
    ASSIGN_OR_RETURN(const Measurement measurement, Watch(LabelOf(kind, interface), load));
    kind.write = false;
    Load check =
        Describe(kind, interface == Interface::kFuse ? Interface::kRing : Interface::kFuse, path);
    check.requests = measurement.latencies.count();
    check.time_limit = Load().time_limit;
    RETURN_IF_ERROR(Watch("checking", check).status());
    std::filesystem::remove_all(path);
    Report(kind.name, load, measurement);
    return absl::OkStatus();
  }

  absl::Status MeasureRead(const Kind& kind, Interface interface) {
    const bool small = kind.pattern == Pattern::kWholeFiles;
    const std::string path =
        plan_.file.empty() ? plan_.folder + (small ? "/small" : "/large") : plan_.file;
    if (!std::filesystem::exists(path)) {
      if (small) std::filesystem::create_directory(path);
      Kind writing = small ? kind : kKinds.front();
      writing.write = true;
      RETURN_IF_ERROR(Watch("preparing", Describe(writing, Interface::kRing, path)).status());
    }
    const Load load = Describe(kind, interface, path);
    ASSIGN_OR_RETURN(const Measurement measurement, Watch(LabelOf(kind, interface), load));
    Report(kind.name, load, measurement);
    return absl::OkStatus();
  }

  static std::string LabelOf(const Kind& kind, Interface interface) {
    return fmt::format("{} through {}", kind.name, NameOf(interface));
  }

  // Runs a load, and shows how far it has come on standard error.
  static absl::StatusOr<Measurement> Watch(std::string_view label, const Load& load) {
    const bool terminal = isatty(STDERR_FILENO) != 0;
    progress.requests = 0;
    auto running = std::async(std::launch::async, [&load] { return bench::Run(load, progress); });
    while (running.wait_for(kProgressInterval) == std::future_status::timeout) {
      fmt::print(stderr, "{}: {}{}", label, FormatSize(progress.requests * load.block_bytes),
                 terminal ? "\x1b[K\r" : "\n");
    }
    if (terminal) fmt::print(stderr, "\x1b[K");
    return running.get();
  }

  void Report(std::string_view name, const Load& load, const Measurement& measurement) {
    const uint64_t requests = measurement.latencies.count();
    const double rate = static_cast<double>(requests) / Seconds(measurement.elapsed);
    const double mib_per_s = rate * static_cast<double>(load.block_bytes) / kMiB;
    const auto micros = [&](double fraction) {
      return Seconds(measurement.latencies.Quantile(fraction)) * 1e6;
    };
    const uint32_t in_flight = load.threads * load.depth;
    if (!json_) {
      fmt::print("{:<16}{:<8}{:>9}{:>10.1f}{:>12.0f}{:>10.0f}{:>10.0f}{:>10.0f}\n", name,
                 NameOf(load.interface), in_flight, mib_per_s, rate, micros(0.5), micros(0.99),
                 micros(0.999));
      fflush(stdout);
      return;
    }
    results_.push_back(JsonObject{{"load", name},
                                  {"through", NameOf(load.interface)},
                                  {"in_flight", JsonInteger(in_flight)},
                                  {"requests", JsonInteger(requests)},
                                  {"bytes", JsonInteger(requests * load.block_bytes)},
                                  {"seconds", Seconds(measurement.elapsed)},
                                  {"mib_per_s", mib_per_s},
                                  {"requests_per_s", rate},
                                  {"p50_us", micros(0.5)},
                                  {"p99_us", micros(0.99)},
                                  {"p999_us", micros(0.999)}});
  }

  const Plan& plan_;
  bool json_;
  uint64_t seed_ = RandomId();
  JsonArray results_;
};

// Deletes the benchmark's files however it ends.
struct FolderRemover {
  ~FolderRemover() {
    std::error_code ignored;
    std::filesystem::remove_all(path, ignored);
  }

  const std::string& path;
};

}  // namespace

absl::Status BenchCommand::Run() const {
  ASSIGN_OR_RETURN(const Plan plan, MakePlan(*this));
  if (plan.folder.empty()) return Benchmark(plan, json).Run();

  // The first signal lets the files be deleted, and a second one ends the program.
  struct sigaction stop{};
  stop.sa_handler = [](int) { progress.stop = true; };
  stop.sa_flags = SA_RESETHAND | SA_RESTART;
  for (const int signal : {SIGINT, SIGTERM, SIGHUP, SIGPIPE}) sigaction(signal, &stop, nullptr);
  if (mkdir(plan.folder.c_str(), S_IRWXU) != 0) return ErrnoError(errno, plan.folder);
  const FolderRemover remover{plan.folder};
  return Benchmark(plan, json).Run();
}

}  // namespace redfs

// The command lines of `redfs` and `mount.redfuse`. Only this file includes CLI11, which is slow to
// compile.

#include <fcntl.h>

#include <CLI/CLI.hpp>
#include <csignal>
#include <cstdio>
#include <filesystem>
#include <functional>
#include <memory>

#include "cli/commands.h"

namespace redfs {
namespace {

// Exit statuses. mount(8) has its own, for its helpers.
struct ExitCodes {
  int usage;
  int failure;
};
constexpr ExitCodes kRedfsExit = {.usage = 2, .failure = 1};
constexpr ExitCodes kMountHelperExit = {.usage = 1, .failure = 32};

constexpr const char* kSourceHelp = "DIR/cluster.toml, or HOST:PORT[,HOST:PORT] with a key file";
constexpr const char* kMountOptionsHelp = R"(Mount options:
  memory=SIZE      budget for buffers and caches (default 1G)
  io_timeout=TIME  how long a call waits for the cluster before EIO (default 10min)
  threads=N        threads that move file data (default: one for every four cores)
  subdir=PATH      show this directory as the root
  keyfile=FILE     the cluster key; needed with HOST:PORT
  log=FILE         log here, and not to syslog
  prefer_cache     keep large files in the page cache too, at a cost to streams
  hf3fs            add the 3fs-virt directory, for programs built for 3FS
  noencrypt        send data in the clear, if the servers allow it too
  ro, noexec, allow_other and the other generic options

Examples:
  redfs mount /srv/redfs/cluster.toml /mnt -o memory=4G
  mount -t redfuse meta1:7400 /mnt -o keyfile=/etc/redfs/cluster.key,ro)";

// A program's arguments, and the command that they chose.
class CommandLine {
 public:
  CommandLine(const char* name, const char* description, ExitCodes codes)
      : app_(description, name), codes_(codes) {
    app_.set_version_flag("-V,--version", "redfs " REDFS_VERSION);
  }

  CLI::App& app() { return app_; }

  // Returns a command for the caller to bind options to. It runs if `app` is chosen.
  template <typename Command>
  Command& Bind(CLI::App& app) {
    auto command = std::make_shared<Command>();
    app.callback([this, command] { chosen_ = [command] { return command->Run(); }; });
    return *command;
  }

  int Run(int argc, char** argv) {
    try {
      app_.parse(argc, argv);
    } catch (const CLI::ParseError& error) {
      return app_.exit(error) == 0 ? 0 : codes_.usage;
    }
    if (!chosen_) {
      fmt::print(stderr, "{}", app_.help());
      return codes_.usage;
    }
    const absl::Status status = RunChosen();
    if (status.ok()) return 0;
    fmt::print(stderr, "{}: {}\n", app_.get_name(), status);
    return codes_.failure;
  }

 private:
  absl::Status RunChosen() const {
    try {
      RETURN_IF_ERROR(chosen_());
    } catch (const std::filesystem::filesystem_error& error) {
      return ErrnoError(error.code().value(), error.path1().string());
    } catch (const std::system_error& error) {
      return absl::UnknownError(error.what());
    }
    if (fflush(stdout) != 0 || ferror(stdout) != 0) return ErrnoError(errno, "standard output");
    return absl::OkStatus();
  }

  CLI::App app_;
  ExitCodes codes_;
  std::function<absl::Status()> chosen_;
};

CLI::App& AddCommand(CommandLine& line, const char* name, const char* summary, const char* footer) {
  return *line.app().add_subcommand(name, summary)->footer(footer);
}

void AddPositional(CLI::App& app, const char* name, std::string& target, const char* help) {
  app.add_option(name, target, help)->required()->type_name("");
}

void AddOptional(CLI::App& app, const char* flag, const char* type,
                 std::optional<std::string>& target, const char* help) {
  app.add_option_function<std::string>(
         flag, [&target](const std::string& text) { target = text; }, help)
      ->type_name(type);
}

void AddJsonFlag(CLI::App& app, bool& json) { app.add_flag("--json", json, "Print JSON"); }

void AddMountArguments(CLI::App& app, MountCommand& mount) {
  AddPositional(app, "SOURCE", mount.source, kSourceHelp);
  AddPositional(app, "MOUNTPOINT", mount.path, "An existing folder");
  app.add_option("-o,--options", mount.options, "Mount options, separated by commas")
      ->type_name("LIST")
      ->allow_extra_args(false);
}

void AddUp(CommandLine& line) {
  CLI::App& app = AddCommand(line, "up", "Start a one-machine cluster, or what is dead of one",
                             "Examples:\n"
                             "  redfs up /srv/redfs\n"
                             "  redfs up /srv/redfs --nodes 8 --size 500G --listen 10.0.0.5");
  auto& up = line.Bind<UpCommand>(app);
  AddPositional(app, "DIR", up.directory, "A new or empty folder, or an earlier cluster's");
  AddOptional(app, "--nodes", "N", up.nodes, "Data nodes (default 6)");
  AddOptional(app, "--size", "SIZE", up.size, "Capacity of each node (default 64G)");
  AddOptional(app, "--listen", "ADDR", up.listen, "Address to serve on (default 127.0.0.1)");
}

void AddDown(CommandLine& line) {
  CLI::App& app = AddCommand(line, "down", "Stop a one-machine cluster, keeping its files",
                             "Example:\n  umount /mnt && redfs down /srv/redfs");
  auto& down = line.Bind<DownCommand>(app);
  AddPositional(app, "DIR", down.directory, "The folder that was given to `redfs up`");
  app.add_flag("--force", down.force, "Stop even while it is mounted on this machine");
}

void AddMount(CommandLine& line) {
  CLI::App& app = AddCommand(line, "mount", "Mount a cluster", kMountOptionsHelp);
  auto& mount = line.Bind<MountCommand>(app);
  AddMountArguments(app, mount);
  app.add_flag("-f,--foreground", mount.foreground, "Stay attached, and log to standard error");
}

void AddStatus(CommandLine& line) {
  CLI::App& app = AddCommand(line, "status", "Show a cluster's nodes, space and protection",
                             "Examples:\n"
                             "  redfs status /srv/redfs/cluster.toml\n"
                             "  redfs status meta1:7400 --keyfile cluster.key --json");
  auto& status = line.Bind<StatusCommand>(app);
  AddPositional(app, "SOURCE", status.source, kSourceHelp);
  app.add_option("--keyfile", status.key_file, "The cluster key")->type_name("FILE");
  AddJsonFlag(app, status.json);
}

void AddLayout(CommandLine& line) {
  CLI::App& app = AddCommand(line, "layout", "Show where a file's bytes are stored",
                             "Example:\n  redfs layout /mnt/checkpoint.pt");
  auto& layout = line.Bind<LayoutCommand>(app);
  AddPositional(app, "FILE", layout.path, "A regular file on a RedFS mount");
  AddJsonFlag(app, layout.json);
}

void AddPolicy(CommandLine& line) {
  CLI::App& app = AddCommand(line, "policy", "Show or set where a directory's new files are stored",
                             "Examples:\n"
                             "  redfs policy /mnt/datasets --code 8+3 --class qlc\n"
                             "  redfs policy /mnt/checkpoints --lifetime 6h");
  auto& policy = line.Bind<PolicyCommand>(app);
  AddPositional(app, "DIR", policy.path, "A directory, or a file, on a RedFS mount");
  AddOptional(app, "--code", "K+M", policy.code, "Data and parity shards, or \"default\"");
  AddOptional(app, "--class", "NAME", policy.device_class, "The class of devices, or \"any\"");
  AddOptional(app, "--lifetime", "TIME", policy.lifetime, "How long data stays, or \"unknown\"");
  AddJsonFlag(app, policy.json);
}

void AddStats(CommandLine& line) {
  CLI::App& app = AddCommand(line, "stats", "Show a mount's process id and counters",
                             "Example:\n  redfs stats /mnt --json");
  auto& stats = line.Bind<StatsCommand>(app);
  AddPositional(app, "MOUNT", stats.path, "Any path on a RedFS mount");
  AddJsonFlag(app, stats.json);
}

void AddBench(CommandLine& line) {
  CLI::App& app =
      AddCommand(line, "bench", "Measure a mount through FUSE and through rings",
                 R"(Loads: seq-write, seq-read, rand-write-4k, rand-read-4k, rand-read-128k,
small-write, small-read

Examples:
  redfs bench /mnt
  redfs bench /mnt --load rand-read-4k --size 8G --time 30 --json)");
  auto& bench = line.Bind<BenchCommand>(app);
  AddPositional(app, "MOUNT", bench.path, "A writable folder on a RedFS mount, or a file to read");
  app.add_option("--load", bench.loads, "Run only these loads")
      ->type_name("LIST")
      ->delimiter(',')
      ->allow_extra_args(false);
  const auto add = [&](const char* flag, const char* type, std::string& target, const char* help) {
    app.add_option(flag, target, help)->type_name(type)->capture_default_str();
  };
  add("--through", "fuse|ring", bench.through, "Use only this interface");
  add("--size", "SIZE", bench.size, "Size of the large file");
  add("--time", "TIME", bench.time, "Length of each random load");
  add("--files", "N", bench.files, "Small files, of 108 KiB each");
  add("--jobs", "N", bench.jobs, "Threads for small files, and for random loads through FUSE");
  add("--depth", "N", bench.depth, "Ring requests in flight, up to 16 MiB");
  AddJsonFlag(app, bench.json);
}

void AddServers(CommandLine& line) {
  CLI::App& meta = AddCommand(line, "meta", "Run a metadata server in the foreground",
                              R"(Example of CONFIG:
  cluster = "/etc/redfs/cluster.toml"
  state = "/var/lib/redfs/meta")");
  AddPositional(meta, "CONFIG", line.Bind<MetaCommand>(meta).config, "A TOML file");

  CLI::App& store = AddCommand(line, "store", "Run a data node in the foreground",
                               R"(Example of CONFIG:
  cluster = "/etc/redfs/cluster.toml"
  name = "node1"
  listen = "10.0.0.11:7401"
  state = "/var/lib/redfs/node1"
  [[device]]
  path = "/dev/nvme1n1")");
  AddPositional(store, "CONFIG", line.Bind<StoreCommand>(store).config, "A TOML file");
}

int RunRedfs(int argc, char** argv) {
  CommandLine line("redfs", "RedFS, an erasure-coded parallel file system", kRedfsExit);
  line.app().require_subcommand(0, 1)->footer(R"(Example:
  redfs up /srv/redfs
  redfs mount /srv/redfs/cluster.toml /mnt
  umount /mnt && redfs down /srv/redfs

`redfs SUBCOMMAND --help` says more.)");
  AddUp(line);
  AddDown(line);
  AddMount(line);
  AddStatus(line);
  AddLayout(line);
  AddPolicy(line);
  AddStats(line);
  AddBench(line);
  AddServers(line);
  return line.Run(argc, argv);
}

int RunMountHelper(int argc, char** argv) {
  CommandLine line("mount.redfuse", "Mounts RedFS for `mount -t redfuse`", kMountHelperExit);
  CLI::App& app = *line.app().footer(kMountOptionsHelp);
  auto& mount = line.Bind<MountCommand>(app);
  AddMountArguments(app, mount);
  app.add_flag("-f", mount.fake, "Check the arguments, but do not mount");
  app.add_flag("-s", mount.sloppy, "Ignore unknown mount options");
  app.add_flag("-n,-v")->description("Ignored");
  app.add_option("-t")->description("Ignored");
  return line.Run(argc, argv);
}

// Undoes what a careless parent may have left: a closed standard stream, whose number a file of
// ours would take, and an ignored SIGCHLD, which hides how children end.
void ResetInheritedState() {
  for (int fd = STDIN_FILENO; fd <= STDERR_FILENO; ++fd) {
    if (fcntl(fd, F_GETFD) < 0) open("/dev/null", O_RDWR);
  }
  signal(SIGCHLD, SIG_DFL);
}

}  // namespace
}  // namespace redfs

int main(int argc, char** argv) {
  redfs::ResetInheritedState();
  const bool is_helper = argc > 0 && std::string_view(argv[0]).ends_with("mount.redfuse");
  return is_helper ? redfs::RunMountHelper(argc, argv) : redfs::RunRedfs(argc, argv);
}

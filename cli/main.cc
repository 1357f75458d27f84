// The command lines of `redfs` and `mount.redfuse`.

#include <fcntl.h>
#include <unistd.h>

#include <csignal>

#include "cli/command_line.h"
#include "cli/commands.h"
#include "cli/manual.h"
#include "cli/subcommands.h"

namespace redfs {
namespace {

// mount(8) has its own exit statuses for its helpers.
constexpr ExitCodes kMountHelperExit = {.usage = 1, .failure = 32};

constexpr const char* kMountOptionsHelp = R"(Mount options:
  memory=SIZE      budget for buffers and caches (default 1G)
  io_timeout=TIME  how long a call waits for the cluster before EIO (default 10min)
  threads=N        threads that move file data (default: one for every four cores)
  subdir=PATH      show this directory as the root
  keyfile=FILE     the cluster key; needed with HOST:PORT
  log=FILE         log here, and not to syslog
  metrics=ADDR     PORT, HOST:PORT or off, for Prometheus (default: a free port on loopback)
  prefer_cache     keep large files in the page cache too, at a cost to streams
  hf3fs            add the 3fs-virt directory, for programs built for 3FS
  transport=rdma   or tcp: how file data travels (default: as the cluster file says)
  noencrypt        send data in the clear, if the servers allow it too
  ro, noexec, allow_other and the other generic options

Examples:
  redfs mount /srv/redfs/cluster.toml /mnt -o memory=4G
  mount -t redfuse meta1:7400 /mnt -o keyfile=/etc/redfs/cluster.key,ro)";

void AddMountArguments(CommandLine& line, MountCommand& mount) {
  line.AddPositional("SOURCE", &mount.source, kSourceHelp);
  line.AddPositional("MOUNTPOINT", &mount.path, "An existing folder");
  line.AddOption("-o,--options", "OPTIONS", &mount.options, "Mount options, separated by commas");
}

void AddUp(CommandLine& program) {
  CommandLine& line =
      program.AddSubcommand("up", "Start a one-machine cluster, or what is dead of one",
                            R"(Examples:
  redfs up /srv/redfs
  redfs up /srv/redfs --nodes 8 --size 500G --listen 10.0.0.5)");
  auto& up = line.Bind<UpCommand>();
  line.AddPositional("DIR", &up.directory, "A new or empty folder, or an earlier cluster's");
  line.AddOption("--nodes", "N", &up.nodes, "Data nodes (default 6); a larger number adds some");
  line.AddOption("--size", "SIZE", &up.size, "Capacity of each node (default 64G)");
  line.AddOption("--listen", "ADDR", &up.listen, "Address to serve on (default 127.0.0.1)");
  line.AddOption("--transport", "tcp|rdma", &up.transport,
                 "For file data (default tcp); rdma needs --listen");
  line.AddOption("--metadata", "URL", &up.metadata, "A PostgreSQL database, in place of RocksDB");
}

void AddDown(CommandLine& program) {
  CommandLine& line = program.AddSubcommand("down", "Stop a one-machine cluster, keeping its files",
                                            "Example:\n  umount /mnt && redfs down /srv/redfs");
  auto& down = line.Bind<DownCommand>();
  line.AddPositional("DIR", &down.directory, "The folder that was given to `redfs up`");
  line.AddFlag("--force", &down.force, "Stop even while it is mounted on this machine");
}

void AddMount(CommandLine& program) {
  CommandLine& line = program.AddSubcommand("mount", "Mount a cluster", kMountOptionsHelp);
  auto& mount = line.Bind<MountCommand>();
  AddMountArguments(line, mount);
  line.AddFlag("-f,--foreground", &mount.foreground, "Stay attached, and log to standard error");
}

void AddStatus(CommandLine& program) {
  CommandLine& line =
      program.AddSubcommand("status", "Show a cluster's nodes, space and protection",
                            R"(Examples:
  redfs status /srv/redfs/cluster.toml
  redfs status meta1:7400 --keyfile cluster.key --json)");
  auto& status = line.Bind<StatusCommand>();
  line.AddCluster(&status.source, &status.key_file);
  line.AddJsonFlag(&status.json);
}

void AddLayout(CommandLine& program) {
  CommandLine& line = program.AddSubcommand("layout", "Show where a file's bytes are stored",
                                            "Example:\n  redfs layout /mnt/checkpoint.pt");
  auto& layout = line.Bind<LayoutCommand>();
  line.AddPositional("FILE", &layout.path, "A regular file on a RedFS mount");
  line.AddJsonFlag(&layout.json);
}

void AddPolicy(CommandLine& program) {
  CommandLine& line =
      program.AddSubcommand("policy", "Show or set where a directory's new files are stored",
                            R"(Examples:
  redfs policy /mnt/datasets --code 8+3 --class qlc
  redfs policy /mnt/checkpoints --lifetime 6h)");
  auto& policy = line.Bind<PolicyCommand>();
  line.AddPositional("DIR", &policy.path, "A directory, or a file, on a RedFS mount");
  line.AddOption("--code", "K+M", &policy.code, "Data and parity shards, or \"default\"");
  line.AddOption("--class", "NAME", &policy.device_class, "The class of devices, or \"any\"");
  line.AddOption("--lifetime", "TIME", &policy.lifetime, "How long data stays, or \"unknown\"");
  line.AddJsonFlag(&policy.json);
}

void AddStats(CommandLine& program) {
  CommandLine& line = program.AddSubcommand("stats", "Show a mount's process id and counters",
                                            "Example:\n  redfs stats /mnt --json");
  auto& stats = line.Bind<StatsCommand>();
  line.AddPositional("MOUNT", &stats.path, "Any path on a RedFS mount");
  line.AddJsonFlag(&stats.json);
}

void AddBench(CommandLine& program) {
  CommandLine& line = program.AddSubcommand(
      "bench", "Measure a mount through FUSE and through rings",
      R"(Loads: seq-write, seq-read, rand-write-4k, rand-read-4k, rand-read-128k,
small-write, small-read

Examples:
  redfs bench /mnt
  redfs bench /mnt --load rand-read-4k --size 8G --time 30 --json)");
  auto& bench = line.Bind<BenchCommand>();
  line.AddPositional("MOUNT", &bench.path, "A writable folder on a RedFS mount, or a file to read");
  line.AddOption("--load", "LIST", &bench.loads, "Run only these loads");
  line.AddOption("--through", "fuse|ring", &bench.through, "Use only this interface");
  line.AddOption("--size", "SIZE", &bench.size, "Size of the large file");
  line.AddOption("--time", "TIME", &bench.time, "Length of each random load");
  line.AddOption("--files", "N", &bench.files, "Small files, of 108 KiB each");
  line.AddOption("--jobs", "N", &bench.jobs,
                 "Threads for small files, and for random loads through FUSE");
  line.AddOption("--depth", "N", &bench.depth, "Ring requests in flight, up to 16 MiB");
  line.AddJsonFlag(&bench.json);
}

void AddServers(CommandLine& program) {
  CommandLine& meta = program.AddSubcommand("meta", "Run a metadata server in the foreground",
                                            R"(Example of CONFIG:
  cluster = "/etc/redfs/cluster.toml"
  state = "/var/lib/redfs/meta")");
  meta.AddPositional("CONFIG", &meta.Bind<MetaCommand>().config, "A TOML file");

  CommandLine& store = program.AddSubcommand("store", "Run a data node in the foreground",
                                             R"(Example of CONFIG:
  cluster = "/etc/redfs/cluster.toml"
  name = "node1"
  listen = "10.0.0.11:7401"
  state = "/var/lib/redfs/node1"
  [[device]]
  path = "/dev/nvme1n1")");
  store.AddPositional("CONFIG", &store.Bind<StoreCommand>().config, "A TOML file");
}

CommandLine DescribeRedfs();
CommandLine DescribeMountHelper();

struct GenerateCommand {
  std::string what;

  absl::Status Run() const {
    if (what == "redfs.8") {
      fmt::print("{}", ManualPage(DescribeRedfs()));
    } else if (what == "mount.redfuse.8") {
      fmt::print("{}", ManualPage(DescribeMountHelper()));
    } else if (what == "completion") {
      fmt::print("{}", BashCompletion(DescribeRedfs()));
    } else {
      return absl::InvalidArgumentError("choose redfs.8, mount.redfuse.8 or completion");
    }
    return absl::OkStatus();
  }
};

void AddGenerate(CommandLine& program) {
  CommandLine& line =
      program.AddSubcommand("generate", "Print a manual page, or completion for bash",
                            R"(Examples:
  redfs generate redfs.8 | man -l -
  redfs generate completion > ~/.local/share/bash-completion/completions/redfs)");
  line.AddPositional("WHAT", &line.Bind<GenerateCommand>().what,
                     "redfs.8, mount.redfuse.8 or completion");
}

CommandLine DescribeRedfs() {
  CommandLine program{.name = "redfs",
                      .summary = "RedFS, an erasure-coded parallel file system",
                      .footer = R"(Example:
  redfs up /srv/redfs
  redfs mount /srv/redfs/cluster.toml /mnt
  umount /mnt && redfs down /srv/redfs

`redfs SUBCOMMAND --help` says more.)"};
  AddUp(program);
  AddDown(program);
  AddMount(program);
  AddStatus(program);
  AddFsck(program);
  AddUpkeep(program);
  AddBackup(program);
  AddRestore(program);
  AddConfirm(program);
  AddLayout(program);
  AddPolicy(program);
  AddTop(program);
  AddStats(program);
  AddBench(program);
  AddSetup(program);
  AddServers(program);
  AddGenerate(program);
  return program;
}

CommandLine DescribeMountHelper() {
  static bool ignored_flag = false;
  static std::string ignored_type;
  CommandLine line{.name = "mount.redfuse",
                   .summary = "Mounts RedFS for `mount -t redfuse`",
                   .footer = kMountOptionsHelp};
  auto& mount = line.Bind<MountCommand>();
  AddMountArguments(line, mount);
  line.AddFlag("-f", &mount.fake, "Check the arguments, but do not mount");
  line.AddFlag("-s", &mount.sloppy, "Ignore unknown mount options");
  line.AddFlag("-n,-v", &ignored_flag, "Ignored");
  line.AddOption("-t", "TYPE", &ignored_type, "Ignored");
  return line;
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
  // The kernel calls the type fuse.redfuse, so that is what mount(8) looks for on a remount.
  const std::string_view name = argc > 0 ? argv[0] : "";
  if (name.ends_with("mount.redfuse") || name.ends_with("mount.fuse.redfuse")) {
    return RunCommandLine(redfs::DescribeMountHelper(), redfs::kMountHelperExit, argc, argv);
  }
  return RunCommandLine(redfs::DescribeRedfs(), {}, argc, argv);
}

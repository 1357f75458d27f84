// The parsers of values, mount options and configuration files.

#include <filesystem>
#include <random>

#include "absl/strings/str_replace.h"
#include "cli/config.h"
#include "cli/files.h"
#include "cli/mount_settings.h"
#include "cli/values.h"
#include "tests/support/support.h"

namespace redfs {
namespace {

using namespace std::chrono_literals;
using Catch::Contains;
using testing::Must;

std::string ErrorOf(const absl::Status& status) { return std::string(status.message()); }

template <typename T>
std::string ErrorOf(const absl::StatusOr<T>& result) {
  return ErrorOf(result.status());
}

constexpr const char* kCluster = R"(id = "00000000000000ab"
metadata = ["127.0.0.1:7400"]
key_file = "the key"
[local]
nodes = 6
size = "64G"
)";

constexpr const char* kStore = R"(cluster = "../cluster.toml"
name = "nœud 1"
listen = "[::1]:0"
state = "my state"
[[device]]
path = "../disk one"
size = "1.5G"
[[device]]
path = "/somewhere/else"
)";

// A folder with a space in its name, which holds a key and a cluster file.
class ConfigFolder {
 public:
  ConfigFolder() {
    std::filesystem::create_directories(path + "/node");
    Must(key.Save(path + "/the key"));
    Write("cluster.toml", kCluster);
  }

  std::string Write(const std::string& name, std::string_view text) const {
    Must(ReplaceFile(path + "/" + name, text));
    return path + "/" + name;
  }

  absl::StatusOr<ClusterConfig> LoadClusterWith(const char* old_text, const char* new_text) const {
    return LoadClusterConfig(
        Write("c.toml", absl::StrReplaceAll(kCluster, {{old_text, new_text}})));
  }

  testing::TempDirectory temp;
  std::string path = std::filesystem::canonical(temp.path()) / "a cluster";
  ClusterKey key = ClusterKey::Generate();
};

TEST_CASE("sizes are read however they are spelt") {
  for (const char* text : {"64G", "64g", "64GB", "64GiB", "64Gi", "64 gb", " 64\tGIB ", "65536M",
                           "0.0625T", "68719476736", "68719476736 B"}) {
    CAPTURE(text);
    CHECK(Must(ParseSize(text)) == 64 * kGiB);
  }
}

TEST_CASE("what is not a size is refused") {
  for (const char* text : {"", "G", "-1G", "1,5G", "1.5", "1e3", "64X", "64GG", "6 4G", "inf",
                           "nan", "0x10", ".", "1.2.3G"}) {
    CAPTURE(text);
    CHECK_THAT(ErrorOf(ParseSize(text)), Contains("is not a size"));
  }
  CHECK_THAT(ErrorOf(ParseSize("18446744073709551617")), Contains("too large"));
  CHECK_THAT(ErrorOf(ParseSize("64", kMiB)),
             Contains("least is 1 MiB") && Contains("counts bytes"));
}

TEST_CASE("a formatted size reads back as nearly the same") {
  const uint32_t seed = std::random_device()();
  CAPTURE(seed);
  std::mt19937_64 random(seed);
  for (int round = 0; round < 1000; ++round) {
    const uint64_t bytes = random() >> (12 + random() % 52);
    CHECK(Must(ParseSize(std::to_string(bytes))) == bytes);
    CHECK(Must(ParseSize(FormatSize(bytes))) == Approx(bytes).epsilon(0.051));
  }
}

TEST_CASE("durations are seconds unless they carry a unit") {
  CHECK(Must(ParseDuration("30")) == 30s);
  CHECK(Must(ParseDuration("0.25")) == 250ms);
  CHECK(Must(ParseDuration("500ms")) == 500ms);
  CHECK(Must(ParseDuration("10m")) == 10min);
  CHECK(Must(ParseDuration("10 Min")) == 10min);
  CHECK(Must(ParseDuration("1.5h")) == 90min);
  for (const char* text : {"", "soon", "-1", "1h30m", "5G", "0", "99999999999999999999"}) {
    CAPTURE(text);
    CHECK_THAT(ErrorOf(ParseDuration(text)), Contains("duration"));
  }
}

TEST_CASE("counts stay within their range") {
  CHECK(Must(ParseCount("3", 3, 5)) == 3);
  CHECK(Must(ParseCount("05", 3, 5)) == 5);
  for (const char* text : {"2", "6", "-4", "4.5", "four", "", "4294967300"}) {
    CAPTURE(text);
    CHECK_THAT(ErrorOf(ParseCount(text, 3, 5)), Contains("from 3 to 5"));
  }
}

TEST_CASE("suggested commands quote their paths") {
  CHECK(ShellQuote("/srv/redfs-1") == "/srv/redfs-1");
  CHECK(ShellQuote("it's $here") == R"('it'\''s $here')");
}

TEST_CASE("mount options set what they name") {
  MountSettings settings;
  Must(
      settings.Apply(R"(memory=2G,IO-Timeout=5,threads=3,keyfile="/A, b",subdir=/d,ro,noencrypt)"));
  CHECK(settings.file_system.memory_bytes == 2 * kGiB);
  CHECK(settings.file_system.io_timeout == 5s);
  CHECK(settings.file_system.threads == 3);
  CHECK(settings.key_file == "/A, b");
  CHECK(settings.mount.subdirectory == "/d");
  CHECK(settings.mount.read_only);
  CHECK_FALSE(settings.encrypt);

  Must(settings.Apply("rw,memory=1G"));
  CHECK_FALSE(settings.mount.read_only);
  CHECK(settings.file_system.memory_bytes == kGiB);
}

TEST_CASE("the options of fstab are accepted") {
  MountSettings settings;
  Must(
      settings.Apply("defaults,_netdev,nofail,noauto,,x-systemd.requires=a,X-mount.mkdir,user=me,"
                     "noatime,nosuid,nodev,noexec,comment=x"));
  CHECK_FALSE(settings.mount.exec);
}

TEST_CASE("a bad mount option is named") {
  MountSettings settings;
  CHECK_THAT(ErrorOf(settings.Apply("ro,memroy=1G")),
             Contains("'memroy=1G'") && Contains("memory="));
  CHECK_THAT(ErrorOf(settings.Apply("memory=1M")), Contains("memory") && Contains("128 MiB"));
  CHECK_THAT(ErrorOf(settings.Apply("threads")), Contains("threads"));
  CHECK_THAT(ErrorOf(settings.Apply("keyfile=")), Contains("needs a path"));
  CHECK_THAT(ErrorOf(settings.Apply("ro=0")), Contains("'ro=0'"));
  CHECK_THAT(ErrorOf(settings.Apply("log=\"a")), Contains("quote"));
  CHECK_THAT(ErrorOf(settings.Apply("remount,ro")), Contains("unmount"));
  CHECK(settings.Apply("memroy=1G", /*sloppy=*/true).ok());
}

TEST_CASE_METHOD(ConfigFolder, "a cluster file is read however it was saved") {
  const std::string text =
      GENERATE(as<std::string>(), kCluster, std::string("\xEF\xBB\xBF") + kCluster,
               absl::StrReplaceAll(kCluster, {{"\n", "\r\n"}}),
               "ID='00000000000000AB'\nMetadata=' 127.0.0.1:7400'\nKey-File='./the key'\n"
               "[LOCAL]\nNodes='6'\nSize='64 gb'");
  const ClusterConfig config = Must(LoadClusterConfig(Write("c.toml", text)));
  CHECK(config.id == ClusterId{0xab});
  CHECK(JoinAddresses(config.metadata_servers) == "127.0.0.1:7400");
  CHECK(Must(config.LoadTransport()).key.bytes == key.bytes);
  CHECK(config.encrypt);
  REQUIRE(config.local);
  CHECK(config.local->nodes == 6);
  CHECK(config.local->node_bytes == 64 * kGiB);
}

TEST_CASE_METHOD(ConfigFolder, "a mistake in a file is reported with its line") {
  const auto [old_text, new_text, message] = GENERATE(table<const char*, const char*, const char*>({
      {"key_file", "keyfil", "c.toml:3: unknown key 'keyfil'"},
      {"nodes = 6", "nodes = 6\ncolour = 1", "c.toml:6: unknown key 'colour'"},
      {"[local]", "[locale]", "c.toml:4: unknown key 'locale'"},
      {"nodes = 6", "nodes = 2", "c.toml:5: nodes: '2' is not"},
      {"nodes = 6", "nodes = [6]", "c.toml:5: nodes: expected"},
      {"nodes = 6", "nodes = 6\nNODES = 7", "nodes: it is set twice"},
      {"nodes = 6", "", "c.toml:4: nodes: it is missing"},
      {"\"64G\"", "64G", "need quotes"},
      {"64G", "64 bananas", "c.toml:6: size: '64 bananas' is not a size"},
      {":7400", "", "c.toml:2: metadata:"},
      {"\"127.0.0.1:7400\"", "", "c.toml:2: metadata: the list is empty"},
      {"00ab", "ab", "c.toml:1: id:"},
      {"the key", "keys\\the", "c.toml:3: key_file: it holds a control character"},
      {"[local]", "encrypt = 'maybe'\n[local]", "c.toml:4: encrypt:"},
  }));
  CHECK_THAT(ErrorOf(LoadClusterWith(old_text, new_text)), Contains(message));
}

TEST_CASE_METHOD(ConfigFolder, "a file that is no configuration is refused") {
  CHECK_THAT(ErrorOf(LoadClusterConfig(path + "/none")), Contains("none: No such file"));
  CHECK_THAT(ErrorOf(LoadClusterConfig(path)), Contains("Is a directory"));
  CHECK_THAT(ErrorOf(LoadClusterConfig(Write("big", std::string(2 * kMiB, '#')))),
             Contains("too large"));
  CHECK_THAT(ErrorOf(LoadClusterConfig(Write("noise", testing::RandomBytes(999, 1)))),
             Contains("must be TOML"));
}

TEST_CASE_METHOD(ConfigFolder, "paths start at the folder of the file that names them") {
  const StoreOptions store = Must(LoadStoreConfig(Write("node/s.toml", kStore))).options;
  CHECK(store.cluster == ClusterId{0xab});
  CHECK(store.transport.key.bytes == key.bytes);
  CHECK(store.failure_domain == store.name);  // The cluster is one of `redfs up`.
  CHECK(store.listen.host == "::1");
  CHECK(store.state_directory == path + "/node/my state");
  REQUIRE(store.devices.size() == 2);
  CHECK(store.devices[0].path == path + "/disk one");
  CHECK(store.devices[0].capacity_bytes == 1536 * kMiB);
  CHECK(store.devices[1].path == "/somewhere/else");
  CHECK(store.devices[1].capacity_bytes == 0);
}

TEST_CASE_METHOD(ConfigFolder, "a metadata server listens where the cluster file says") {
  const std::string file = Write("m.toml", "cluster='cluster.toml'\nstate='s'\nlease=2.5\n");
  const MetaOptions meta = Must(LoadMetaConfig(file)).options;
  CHECK(meta.listen.ToString() == "127.0.0.1:7400");
  CHECK(meta.lease == 2500ms);

  Write("cluster.toml", absl::StrReplaceAll(kCluster, {{":7400", ":7400, 127.0.0.1:7401"}}));
  CHECK_THAT(ErrorOf(LoadMetaConfig(file)), Contains("add a listen key"));
}

TEST_CASE_METHOD(ConfigFolder, "a source is a file, a folder or a list of addresses") {
  CHECK(Must(ResolveCluster(path, "")).source == path + "/cluster.toml");
  CHECK(Must(ResolveCluster(path + "/cluster.toml", "/other")).key_file == "/other");
  CHECK(Must(ResolveCluster("localhost:1,[::1]:2", "k")).metadata_servers.size() == 2);
  CHECK_THAT(ErrorOf(ResolveCluster("localhost:1", "")), Contains("keyfile="));
  CHECK_THAT(ErrorOf(ResolveCluster(path + "/node", "")), Contains("redfs up"));
}

}  // namespace
}  // namespace redfs

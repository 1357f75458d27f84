// The index on real files: what it holds after a crash, a torn write and damage.
#include <fmt/format.h>

#include <filesystem>
#include <fstream>
#include <map>
#include <random>
#include <sstream>

#include "base/metrics.h"
#include "server/store/index.h"
#include "tests/support/support.h"

namespace redfs::store {
namespace {

namespace fs = std::filesystem;
using testing::Must;
using Model = std::map<std::string, std::string>;

constexpr int kKeys = 60;

std::string Key(int number) { return fmt::format("{}{:02}", number % 2 == 0 ? 'C' : 'S', number); }

struct Files {
  absl::StatusOr<std::unique_ptr<Index>> Open() const {
    return OpenRocksIndex(directory.path(), IndexMode::kCreate, 4 * kMiB);
  }
  std::string ReadJournal() const {
    std::ostringstream bytes;
    bytes << std::ifstream(journal).rdbuf();
    return bytes.str();
  }
  void WriteJournal(const std::string& bytes) const { std::ofstream(journal) << bytes; }

  testing::TempDirectory directory;
  std::string journal = directory.path() + "/JOURNAL";
};

bool Holds(Index& index, const Model& model) {
  std::vector<Model::value_type> scanned;
  Must(index.Scan("", [&](std::string_view key, std::string_view value) {
    scanned.emplace_back(key, value);
    return absl::OkStatus();
  }));
  bool same = std::ranges::equal(scanned, model);
  for (int number = 0; number < kKeys; ++number) {
    const std::string key = Key(number);
    const std::string value = model.contains(key) ? model.at(key) : "";
    same &= index.GetFromMemory(key).value_or(value) == value && Must(index.Get(key)) == value;
  }
  return same;
}

IndexBatch RandomBatch(std::mt19937_64& random, Model& model) {
  IndexBatch batch;
  for (uint64_t count = 1 + (random() % 5); count > 0; --count) {
    const std::string key = Key(static_cast<int>(random() % kKeys));
    if (random() % 3 == 0) {
      model.erase(key);
      batch.push_back({key, std::nullopt});
    } else {
      const uint64_t limit = random() % 40 == 0 ? 3 * kMiB / 2 : 20 * kKiB;
      model[key] = std::string(1 + (random() % limit), static_cast<char>(random()));
      batch.push_back({key, model[key]});
    }
  }
  return batch;
}

// Closing writes nothing to the journal, so each reopening recovers as it would after a crash.
TEST_CASE_METHOD(Files, "a power cut in a commit leaves the index with all of it or none") {
  std::mt19937_64 random(1);
  Model model;
  int torn = 0;
  int with_checkpoints = 0;
  for (int round = 0; round < 30; ++round) {
    CAPTURE(round);
    auto index = Must(Open());
    REQUIRE(Holds(*index, model));
    const uint64_t checkpoints = Counter::ValueOf("store_checkpoints_total");
    for (uint64_t i = random() % 60; i > 0; --i) Must(index->Commit(RandomBatch(random, model)));
    with_checkpoints += Counter::ValueOf("store_checkpoints_total") > checkpoints ? 1 : 0;
    REQUIRE(Holds(*index, model));

    const Model earlier = model;
    std::string before = ReadJournal();
    Must(index->Commit(RandomBatch(random, model)));
    index.reset();
    // One of the sectors that the last commit changed never reached the disk.
    std::string after = ReadJournal();
    before.resize(after.size());
    std::vector<size_t> changed;
    for (size_t at = 0; at < after.size(); at += 512) {
      if (after.compare(at, 512, before, at, 512) != 0) changed.push_back(at);
    }
    if (changed.size() < 2 || round % 3 == 0) continue;
    const size_t lost = changed[random() % (changed.size() / 2)];  // The end may be only padding.
    WriteJournal(after.replace(lost, 512, before, lost, 512));
    if (!Holds(*Must(Open()), model)) {
      model = earlier;
      ++torn;
    }
  }
  CHECK(Holds(*Must(Open()), model));
  CHECK(torn > 5);
  CHECK(with_checkpoints > 5);
}

TEST_CASE_METHOD(Files, "a journal's record has its golden bytes") {
  Must(Must(Open())->Commit({{"ab", "c"}, {"d", std::nullopt}}));
  const std::string bytes = ReadJournal();
  const std::vector<uint8_t> after_lap(bytes.begin() + 8, bytes.begin() + 37);
  CHECK(fmt::format("{:02x}", fmt::join(after_lap, "")) ==
        "00000014"
        "8529486a"
        "0000000200000001616263"
        "000000010000000064"
        "00");
  CHECK(bytes.size() == kMiB);
}

TEST_CASE_METHOD(Files, "an index whose journal has lost commits is refused") {
  {
    const auto index = Must(Open());
    for (const char* value : {"first", "second"}) Must(index->Commit({{Key(1), value}}));
  }
  std::string bytes = ReadJournal();
  bytes[bytes.find("first")] ^= 1;
  WriteJournal(bytes);
  CHECK(absl::IsDataLoss(Open().status()));
  fs::remove(journal);
  CHECK(absl::IsNotFound(Open().status()));
}

}  // namespace
}  // namespace redfs::store

// store_load LOAD FOLDER [NAME=NUMBER]...: runs one load of load.h, and prints its figures.
#include "absl/strings/numbers.h"
#include "absl/strings/str_split.h"
#include "base/loop.h"
#include "proto/page_checksum.h"
#include "tests/store/load/load.h"

namespace redfs::store::load {

std::vector<uint32_t> ChecksumsOf(ShardId shard, uint64_t first_page, std::string_view pages) {
  std::vector<uint32_t> checksums(pages.size() / kPageBytes);
  for (uint64_t i = 0; i < checksums.size(); ++i) {
    checksums[i] = PageChecksum(shard, first_page + i, pages.substr(i * kPageBytes, kPageBytes));
  }
  return checksums;
}

namespace {

absl::Status Run(const std::vector<std::string>& words) {
  const std::map<std::string, Task<absl::StatusOr<Figures>> (*)(Settings)> loads = {
      {"appends", Appends}, {"calls", Calls}, {"fill", Fill}, {"start", Start}, {"churn", Churn}};
  if (words.size() < 2 || !loads.contains(words[0])) {
    return absl::InvalidArgumentError("usage: store_load LOAD FOLDER [NAME=NUMBER]...");
  }
  Settings settings{words[1]};
  for (size_t i = 2; i < words.size(); ++i) {
    const std::pair<std::string, std::string> pair = absl::StrSplit(words[i], '=');
    if (!absl::SimpleAtoi(pair.second, &settings.numbers[pair.first])) {
      return absl::InvalidArgumentError(words[i] + " is not NAME=NUMBER");
    }
  }
  ASSIGN_OR_RETURN(const auto loop, Loop::Create());
  ASSIGN_OR_RETURN(const Figures figures, loop->Run(loads.at(words[0])(settings)));
  for (const auto& [name, value] : figures) fmt::print("{} {}\n", name, value);
  return absl::OkStatus();
}

}  // namespace
}  // namespace redfs::store::load

int main(int argc, char** argv) {
  const absl::Status status = redfs::store::load::Run({argv + 1, argv + argc});
  if (!status.ok()) fmt::print(stderr, "{}\n", status);
  return status.ok() ? 0 : 1;
}

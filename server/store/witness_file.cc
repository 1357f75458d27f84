#include "server/store/witness_file.h"

#include <endian.h>
#include <fcntl.h>

#include <array>
#include <cstddef>

#include "base/checksum.h"
#include "base/directories.h"
#include "base/log.h"

namespace redfs::store {
namespace {

constexpr std::array<char, 8> kMagic = {'R', 'e', 'd', 'F', 'S', 'w', 'i', 't'};
constexpr uint32_t kVersion = 1;

// Rewritten in place, which needs no free space and which a power cut does not tear.
struct Sector {
  std::array<char, 8> magic = kMagic;
  uint32_t version = htobe32(kVersion);
  uint32_t length = 0;
  std::array<char, 492> bytes{};
  uint32_t checksum = 0;

  uint32_t Sum() const {
    const std::string_view covered(reinterpret_cast<const char*>(this), offsetof(Sector, checksum));
    return htobe32(~ExtendCrc32c(~0U, covered));
  }
};
static_assert(sizeof(Sector) == 512);

}  // namespace

absl::Status WitnessFile::Open(const std::string& state_directory) {
  path_ = state_directory + "/WITNESS";
  Fd file(open(path_.c_str(), O_RDWR | O_CREAT | O_DSYNC | O_CLOEXEC, 0600));
  Sector sector;
  const ssize_t count = file.valid() ? read(file.get(), &sector, sizeof sector) : -1;
  if (count < 0) return ErrnoError(errno, path_);
  if (sector.magic == kMagic && be32toh(sector.version) > kVersion) {
    return absl::FailedPreconditionError(
        fmt::format("{} has format {}; run a newer RedFS", path_, be32toh(sector.version)));
  }
  if (count == 0) {
    RETURN_IF_ERROR(SyncDirectory(state_directory));
  } else if (sector.checksum == sector.Sum() && be32toh(sector.length) <= sector.bytes.size()) {
    witness_.assign(sector.bytes.data(), be32toh(sector.length));
    stored_ = witness_;
  } else {
    LogWarning("{} is damaged, and will be written anew", path_);
  }
  file_ = std::move(file);
  thread_.emplace("witness", 1);
  return absl::OkStatus();
}

void WitnessFile::Set(const std::string& witness) {
  if (witness.empty() || witness.size() > sizeof(Sector::bytes)) return;
  witness_ = witness;
  if (file_.valid() && writing_.size() == 0) writing_.Spawn(Write());
}

Task<> WitnessFile::Write() {
  while (stored_ != witness_) {
    const std::string witness = witness_;
    Sector sector{.length = htobe32(witness.size())};
    witness.copy(sector.bytes.data(), witness.size());
    sector.checksum = sector.Sum();
    int error = 0;
    const std::function<void()> write = [&] {
      if (pwrite(file_.get(), &sector, sizeof sector, 0) < 0) error = errno;
    };
    co_await thread_->Run(write);
    const bool was_failing = std::exchange(failing_, error != 0);
    if (failing_) {  // The next heartbeat tries again.
      if (!was_failing) LogError("{}", ErrnoError(error, path_));
      co_return;
    }
    stored_ = witness;
  }
}

}  // namespace redfs::store

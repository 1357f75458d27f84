#include "rpc/cluster_key.h"

#include <fcntl.h>

#include <algorithm>

#include "absl/strings/ascii.h"
#include "absl/strings/escaping.h"
#include "absl/strings/strip.h"
#include "base/fd.h"
#include "base/random.h"

namespace redfs {

ClusterKey ClusterKey::Generate() {
  ClusterKey key;
  FillRandom(key.bytes);
  return key;
}

absl::StatusOr<ClusterKey> ClusterKey::Load(const std::string& path) {
  const Fd file(open(path.c_str(), O_RDONLY | O_CLOEXEC));
  std::array<char, 256> content{};
  const ssize_t size = file.valid() ? read(file.get(), content.data(), content.size()) : -1;
  if (size < 0) return ErrnoError(errno, fmt::format("cannot read the cluster key {}", path));

  constexpr absl::string_view kByteOrderMark = "\xEF\xBB\xBF";
  const absl::string_view digits = absl::StripAsciiWhitespace(
      absl::StripPrefix({content.data(), static_cast<size_t>(size)}, kByteOrderMark));
  ClusterKey key;
  if (digits.size() != 2 * key.bytes.size() || !std::ranges::all_of(digits, absl::ascii_isxdigit)) {
    return absl::InvalidArgumentError(fmt::format(
        "{} is not a cluster key, which is 64 hexadecimal digits: copy the cluster's cluster.key",
        path));
  }
  std::ranges::copy(absl::HexStringToBytes(digits), key.bytes.begin());
  return key;
}

absl::Status ClusterKey::Save(const std::string& path) const {
  const std::string text = absl::BytesToHexString({bytes.data(), bytes.size()}) + "\n";
  const Fd file(open(path.c_str(), O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, 0600));
  if (!file.valid() || write(file.get(), text.data(), text.size()) != std::ssize(text) ||
      fsync(file.get()) != 0) {
    return ErrnoError(errno, fmt::format("cannot write the cluster key {}", path));
  }
  return absl::OkStatus();
}

}  // namespace redfs

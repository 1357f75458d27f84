#include "server/store/disks.h"

#include <fmt/core.h>
#include <sys/stat.h>
#include <sys/sysmacros.h>

#include <filesystem>
#include <fstream>

namespace redfs::store {
namespace {

namespace fs = std::filesystem;

std::string FirstLine(const fs::path& path) {
  std::string line;
  std::ifstream file(path);
  std::getline(file, line);
  return line;
}

void AddDisksUnder(const std::string& path, std::vector<std::string>& disks);

// Looks through partitions, RAID, LVM and loop devices. `device` is a folder in /sys.
void AddDisksOf(const fs::path& device, std::vector<std::string>& disks) {
  std::error_code ignored;
  if (fs::exists(device / "partition", ignored)) return AddDisksOf(device.parent_path(), disks);
  const size_t known = disks.size();
  for (const fs::directory_entry& lower : fs::directory_iterator(device / "slaves", ignored)) {
    AddDisksOf(fs::canonical(lower, ignored), disks);
  }
  AddDisksUnder(FirstLine(device / "loop/backing_file"), disks);
  if (disks.size() == known) disks.push_back(device.filename());
}

void AddDisksUnder(const std::string& path, std::vector<std::string>& disks) {
  struct stat info = {};
  if (stat(path.c_str(), &info) != 0) return;
  const dev_t number = S_ISREG(info.st_mode) ? info.st_dev : info.st_rdev;
  const std::string name = fmt::format("{}:{}", major(number), minor(number));
  std::error_code missing;  // As for tmpfs, btrfs and overlays.
  const fs::path device = fs::canonical(
      fs::path(S_ISCHR(info.st_mode) ? "/sys/dev/char" : "/sys/dev/block") / name, missing);
  if (missing) return disks.push_back(name);
  AddDisksOf(device, disks);
}

}  // namespace

std::vector<std::string> DisksUnder(const std::string& path) {
  const std::string machine = FirstLine("/proc/sys/kernel/random/boot_id").substr(0, 13);
  std::vector<std::string> disks;
  if (!machine.empty()) AddDisksUnder(path, disks);
  for (std::string& disk : disks) disk = fmt::format("{}/{}", machine, disk);
  return disks;
}

}  // namespace redfs::store

// Changes one file at random, and knows what a power cut may leave of it.
#pragma once

#include <functional>
#include <memory>
#include <string>
#include <vector>

#include "layout/file_system.h"
#include "tests/simulation/world.h"

namespace redfs::simulation {

class CheckedWriter {
 public:
  // The file goes by two names that start with `stem`.
  CheckedWriter(const std::string& stem, uint64_t seed)
      : names_{stem + "a", stem + "b"}, dice_(seed) {}

  // Makes up to `calls` calls, while `goes_on` says so, and leaves the file open.
  Task<absl::Status> Run(FileSystem& fs, int calls, std::function<bool()> goes_on);

  // As close(2).
  Task<absl::Status> Close();
  // Forgets the handle, whose mount has died.
  void Drop() { file_.reset(); }

  // Fails unless the file is as the last acknowledged call left it, or as a later call did.
  Task<absl::Status> Verify(FileSystem& fs);

  Task<absl::Status> Delete(FileSystem& fs);

  // Zero if there is no file.
  InodeId inode() const { return now().name.empty() ? InodeId{} : inode_; }

 private:
  struct State {
    std::string name;  // Empty if there is no file.
    std::string contents;

    friend bool operator==(const State&, const State&) = default;
  };

  const State& now() const { return history_.back(); }
  // Runs a call that leads to `next` and makes it durable.
  Task<absl::Status> Acknowledge(State next, Task<absl::Status> call);

  Task<absl::Status> Step(FileSystem& fs);
  Task<absl::Status> Create(FileSystem& fs);
  Task<absl::Status> Write(uint64_t offset);
  Task<absl::Status> Truncate(FileSystem& fs);

  const std::vector<std::string> names_;
  Dice dice_;
  std::vector<State> history_{1};  // From the last acknowledged state on.
  InodeId inode_{};
  std::shared_ptr<FileHandle> file_;
};

}  // namespace redfs::simulation

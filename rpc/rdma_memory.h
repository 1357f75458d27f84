// A run of bytes, scattered over memory, as a NIC can reach it.
#pragma once

#include <memory>
#include <span>
#include <vector>

#include "rpc/rdma_nic.h"

namespace redfs {

// What lies in a MemoryRegion is used where it is. The rest, such as the unwanted ends of a read's
// first and last page, gets a stand-in from the staging pool.
class RdmaMemory {
 public:
  // A run that is scattered further than this is staged whole.
  static constexpr size_t kMaxPieces = 128;

  struct Piece {
    std::span<char> memory;
    std::shared_ptr<ibv_mr> registration;
  };

  // Neither touches the memory. They take the first kMaxPayloadBytes of it.
  RdmaMemory(const RdmaNic& nic, std::span<const std::span<char>> spans);
  RdmaMemory(const RdmaNic& nic, const BufferList& buffers);

  // Waits for the stand-in, if one is needed. Must precede all that follows.
  Task<> Stage(MemoryLevel level);

  const std::vector<Piece>& pieces() const { return pieces_; }

  // Before the NIC reads the run.
  void CopyToStaging() const;
  // After the NIC has written the first `bytes` of it.
  void CopyFromStaging(size_t bytes) const;

 private:
  struct Staged {
    std::span<char> original;
    size_t offset = 0;  // In the run.
  };

  void Add(std::span<char> memory);
  void Plan();

  const RdmaNic& nic_;
  size_t size_ = 0;
  std::vector<Piece> pieces_;
  std::vector<Staged> staged_;  // They follow each other in `staging_`.
  Buffer staging_;
};

}  // namespace redfs

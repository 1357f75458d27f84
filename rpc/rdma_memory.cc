#include "rpc/rdma_memory.h"

#include <algorithm>

#include "base/metrics.h"
#include "rpc/connection.h"

namespace redfs {
namespace {

Counter staged_bytes("rdma_copied_bytes_total");

void Append(std::vector<RdmaMemory::Piece>& pieces, RdmaMemory::Piece next) {
  if (!pieces.empty() && pieces.back().registration == next.registration) {
    std::span<char>& last = pieces.back().memory;
    if (last.data() + last.size() == next.memory.data()) {
      last = {last.data(), last.size() + next.memory.size()};
      return;
    }
  }
  pieces.push_back(std::move(next));
}

}  // namespace

RdmaMemory::RdmaMemory(const RdmaNic& nic, std::span<const std::span<char>> spans) : nic_(nic) {
  for (const std::span<char> memory : spans) Add(memory);
  Plan();
}

RdmaMemory::RdmaMemory(const RdmaNic& nic, const BufferList& buffers) : nic_(nic) {
  for (const Buffer& buffer : buffers) Add(buffer.span());
  Plan();
}

void RdmaMemory::Add(std::span<char> memory) {
  memory = memory.first(std::min(memory.size(), kMaxPayloadBytes - size_));
  if (memory.empty()) return;
  size_ += memory.size();
  Append(pieces_, {memory, nic_.RegistrationOf(memory)});
}

void RdmaMemory::Plan() {
  size_t offset = 0;
  for (Piece& piece : pieces_) {
    if (pieces_.size() > kMaxPieces) piece.registration.reset();
    if (!piece.registration) staged_.push_back({piece.memory, offset});
    offset += piece.memory.size();
  }
}

Task<> RdmaMemory::Stage(MemoryLevel level) {
  if (staged_.empty()) co_return;
  size_t bytes = 0;
  for (const Staged& staged : staged_) bytes += staged.original.size();
  staging_ = co_await RdmaNic::staging().Acquire(bytes, level);
  std::span<char> unused = staging_.span();
  const std::shared_ptr<ibv_mr> registration = nic_.RegistrationOf(unused);
  for (Piece& piece : std::exchange(pieces_, {})) {
    if (!piece.registration) {
      piece = {unused.first(piece.memory.size()), registration};
      unused = unused.subspan(piece.memory.size());
    }
    Append(pieces_, std::move(piece));
  }
}

void RdmaMemory::CopyToStaging() const {
  if (staged_.empty()) return;
  char* next = staging_.data();
  for (const Staged& staged : staged_) next = std::ranges::copy(staged.original, next).out;
  staged_bytes.Add(staging_.size());
}

void RdmaMemory::CopyFromStaging(size_t bytes) const {
  const char* next = staging_.data();
  for (const Staged& staged : staged_) {
    if (staged.offset >= bytes) break;
    const size_t size = std::min(staged.original.size(), bytes - staged.offset);
    std::copy_n(next, size, staged.original.data());
    staged_bytes.Add(size);
    next += size;
  }
}

}  // namespace redfs

// The erasure code: Reed-Solomon over GF(2^8), with ISA-L's Cauchy matrix.
#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "base/buffer.h"
#include "proto/group.h"

namespace redfs {

// Computes some columns of a stripe from k others.
class ColumnCoder {
 public:
  // From the data columns to the parity columns.
  static ColumnCoder Encoder(const Geometry& geometry);

  // The same as the constructor's, from a small cache that each thread has. The result stays valid
  // until the thread's next call.
  static const ColumnCoder& For(const Geometry& geometry, std::span<const uint32_t> sources,
                                std::span<const uint32_t> targets);

  // REQUIRES: `sources` are k distinct columns.
  ColumnCoder(const Geometry& geometry, std::span<const uint32_t> sources,
              std::span<const uint32_t> targets);

  // Reads `size` bytes at each source and writes as many at each target. Never reads a target.
  void Apply(size_t size, std::span<char* const> sources, std::span<char* const> targets) const;

  // The same for one unit whose sources are in pieces. A source that ends early goes on as zeros.
  void Apply(size_t size, std::span<const BufferList> sources,
             std::span<char* const> targets) const;

 private:
  std::vector<unsigned char> tables_;
};

}  // namespace redfs

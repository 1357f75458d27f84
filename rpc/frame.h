// How calls and replies are laid out on a byte stream. Numbers are little-endian.
//
// What one turn of a loop has for a peer leaves as a batch:
//
//   BatchHeader, (FrameHeader, message)..., padding | payload...
//   <------------- the control section ------------>
//
// Since every length comes before any payload, the receiver can take many payloads with one system
// call, each straight into its destination. The control section is padded to kPrefixBytes, so that
// reading that much never reaches into a payload. A batch with no frames is a keep-alive
// or a receipt.
#pragma once

#include <bit>
#include <cstdint>
#include <string>
#include <string_view>

#include "rpc/connection.h"

namespace redfs {

static_assert(std::endian::native == std::endian::little);

struct BatchHeader {
  uint32_t control_bytes = 0;
  uint16_t frames = 0;
  // Not zero if the sender's kernel reads this batch straight from the sender's buffers, which stay
  // untouchable until a later `received_bytes` from the other end has passed them.
  uint16_t lent = 0;
  uint64_t received_bytes = 0;  // How much of the opposite stream the sender has read.
};

enum class FrameKind : uint8_t { kRequest = 1, kReply = 2, kCancel = 3 };  // The last on RDMA only.

struct FrameHeader {
  uint64_t call = 0;  // Chosen by the caller, and repeated in the reply.
  uint32_t message_bytes = 0;
  uint32_t payload_bytes = 0;
  MethodId method = 0;
  FrameKind kind{};
  uint8_t status_code = 0;  // An absl::StatusCode. Unless OK, the message is the error's text.
  int32_t error_number = 0;
};

static_assert(sizeof(BatchHeader) == 16 && sizeof(FrameHeader) == 24);

inline constexpr size_t kPrefixBytes = 256;

// A batch takes no further frame once its control section is this long.
inline constexpr size_t kFullControlBytes = 64 * kKiB;
inline constexpr size_t kMaxControlBytes =
    kFullControlBytes + sizeof(FrameHeader) + kMaxMessageBytes;

struct Frame {
  FrameHeader header;
  std::string_view message;
};

// The decoders take what they return off the front of any bytes. An error's text completes "the
// peer sent ...".
absl::StatusOr<BatchHeader> TakeBatchHeader(std::string_view& prefix);
absl::StatusOr<Frame> TakeFrame(std::string_view& control);
absl::Status CheckFrameHeader(const FrameHeader& header);

// REQUIRES: enough bytes.
template <typename Struct>
Struct TakeStruct(std::string_view& bytes) {
  Struct value;
  REDFS_CHECK(bytes.size() >= sizeof value);
  bytes.remove_prefix(bytes.copy(reinterpret_cast<char*>(&value), sizeof value));
  return value;
}

template <typename Struct>
std::string_view BytesOf(const Struct& value) {
  return {reinterpret_cast<const char*>(&value), sizeof value};
}

}  // namespace redfs

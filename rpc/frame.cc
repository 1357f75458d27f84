#include "rpc/frame.h"

namespace redfs {

absl::Status CheckFrameHeader(const FrameHeader& header) {
  if (header.message_bytes > kMaxMessageBytes || header.payload_bytes > kMaxPayloadBytes) {
    return absl::InvalidArgumentError("an oversized frame");
  }
  return absl::OkStatus();
}

absl::StatusOr<BatchHeader> TakeBatchHeader(std::string_view& prefix) {
  if (prefix.size() < sizeof(BatchHeader)) return absl::InvalidArgumentError("a truncated batch");
  const auto batch = TakeStruct<BatchHeader>(prefix);
  if (batch.control_bytes < kPrefixBytes || batch.control_bytes > kMaxControlBytes) {
    return absl::InvalidArgumentError("a batch of an impossible size");
  }
  return batch;
}

absl::StatusOr<Frame> TakeFrame(std::string_view& control) {
  if (control.size() < sizeof(FrameHeader)) return absl::InvalidArgumentError("a truncated frame");
  Frame frame{TakeStruct<FrameHeader>(control)};
  RETURN_IF_ERROR(CheckFrameHeader(frame.header));
  if (frame.header.message_bytes > control.size()) {
    return absl::InvalidArgumentError("a truncated frame");
  }
  frame.message = control.substr(0, frame.header.message_bytes);
  control.remove_prefix(frame.message.size());
  return frame;
}

}  // namespace redfs

#include "rpc/rdma_stream.h"

#include <algorithm>

#include "base/metrics.h"
#include "rpc/frame.h"

namespace redfs {
namespace {

Counter messages_sent("rdma_messages_sent_total");
Counter credit_waits("rdma_credit_waits_total");

}  // namespace

absl::StatusOr<std::unique_ptr<RdmaStream>> RdmaStream::Create(RdmaId id, const RdmaNic& nic) {
  ASSIGN_OR_RETURN(auto pair,
                   RdmaQueuePair::Create(std::move(id), nic, kSlots, 2 * kSlots * kSlotBytes));
  std::unique_ptr<RdmaStream> stream(new RdmaStream(std::move(pair)));
  for (uint32_t slot = 0; slot < kSlots; ++slot) stream->pair_->Receive(slot, stream->Slot(slot));
  RETURN_IF_ERROR(stream->pair_->Flush());
  return stream;
}

std::span<char> RdmaStream::Slot(uint32_t slot) const {
  return pair_->message_memory().subspan(slot * kSlotBytes, kSlotBytes);
}

void RdmaStream::Write(std::string_view bytes) {
  constexpr size_t kRoom = kSlotBytes - sizeof(RdmaCredits::Grant);
  while (!bytes.empty()) {
    if (unsent_.empty() || unsent_.back().bytes.size() == kRoom) unsent_.emplace_back();
    std::string& message = unsent_.back().bytes;
    const std::string_view part = bytes.substr(0, kRoom - message.size());
    message.append(part);
    bytes.remove_prefix(part.size());
  }
}

absl::StatusOr<RdmaStream::Flushed> RdmaStream::Flush() {
  Flushed flushed;
  for (; !unsent_.empty() && has_send_slot(); unsent_.pop_front()) {
    const std::optional<RdmaCredits::Grant> grant = credits_.SendData();
    if (!grant) {
      credit_waits.Add();
      break;
    }
    Send(*grant, unsent_.front().bytes);
    flushed = {true, flushed.marks + unsent_.front().marks};
  }
  if (!flushed.sent && (keep_alive_ || credits_.grant_due()) && has_send_slot()) {
    if (const std::optional<RdmaCredits::Grant> grant = credits_.SendBare()) {
      Send(*grant, {});
      flushed.sent = true;
    }
  }
  if (flushed.sent) keep_alive_ = false;
  RETURN_IF_ERROR(pair_->Flush());  // Which posts the receives before the grants for them.
  return flushed;
}

void RdmaStream::Send(RdmaCredits::Grant grant, std::string_view bytes) {
  const std::span<char> slot = Slot(kSlots + next_send_slot_);
  BytesOf(grant).copy(slot.data(), sizeof grant);
  bytes.copy(slot.data() + sizeof grant, bytes.size());
  send_work_[next_send_slot_] = pair_->Send(slot.first(sizeof grant + bytes.size()));
  next_send_slot_ = (next_send_slot_ + 1) % kSlots;
  messages_sent.Add();
}

bool RdmaStream::Accept(RdmaQueuePair::Received message) {
  std::string_view bytes(Slot(message.slot).data(), message.bytes);
  if (bytes.size() < sizeof(RdmaCredits::Grant) ||
      !credits_.Receive(TakeStruct<RdmaCredits::Grant>(bytes))) {
    return false;
  }
  if (bytes.empty()) {
    Repost(message.slot, /*data=*/false);
  } else {
    unread_.push_back({message.slot, bytes});
  }
  return unread_.size() <= RdmaCredits::kDataMessages;
}

void RdmaStream::Read(std::string& bytes, size_t size) {
  while (bytes.size() < size && !unread_.empty()) {
    Unread& next = unread_.front();
    const std::string_view part = next.bytes.substr(0, size - bytes.size());
    bytes.append(part);
    next.bytes.remove_prefix(part.size());
    if (!next.bytes.empty()) break;
    Repost(next.slot, /*data=*/true);
    unread_.pop_front();
  }
}

void RdmaStream::Repost(uint32_t slot, bool data) {
  pair_->Receive(slot, Slot(slot));
  credits_.Reposted(data);
}

}  // namespace redfs

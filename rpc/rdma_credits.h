// Flow control for RDMA messages: none is sent unless the peer has a receive posted for it.
#pragma once

#include <cstdint>
#include <optional>
#include <utility>

namespace redfs {

// Messages that carry data and bare ones, which only return credits or show life, are counted
// apart. So a receiver that has stopped taking data still hears and answers keep-alives.
class RdmaCredits {
 public:
  static constexpr uint16_t kDataMessages = 32;
  static constexpr uint16_t kBareMessages = 4;

  // Starts every message: how many more receives of each kind its sender has posted.
  struct Grant {
    uint16_t data = 0;
    uint16_t bare = 0;
  };

  // These spend a credit, if they can, and return what the message is to start with.
  std::optional<Grant> SendData() {
    if (held_.data == 0) return std::nullopt;
    --held_.data;
    return std::exchange(owed_, {});
  }
  std::optional<Grant> SendBare() {
    // The last credit goes only on a message that gives the peer one, or both could be left mute.
    if (held_.bare == 0 || (held_.bare == 1 && owed_.bare == 0)) return std::nullopt;
    --held_.bare;
    return std::exchange(owed_, {});
  }

  // Whether so much is owed that it is worth a bare message.
  bool grant_due() const {
    return owed_.data >= kDataMessages / 2 || owed_.bare >= kBareMessages / 2;
  }

  // A message's receive has been posted again.
  void Reposted(bool data) { ++(data ? owed_.data : owed_.bare); }

  // Returns false if the peer grants more than it can have.
  bool Receive(Grant grant) {
    if (grant.data > kDataMessages - held_.data || grant.bare > kBareMessages - held_.bare) {
      return false;
    }
    held_.data += grant.data;
    held_.bare += grant.bare;
    return true;
  }

 private:
  Grant held_{kDataMessages, kBareMessages};
  Grant owed_;
};

}  // namespace redfs

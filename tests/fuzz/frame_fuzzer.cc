// libFuzzer's bytes as a stream of batches: through the decoders, and then into a real connection
// on loopback, which must end and give its memory back.

#include <netinet/in.h>
#include <sys/socket.h>

#include "rpc/frame.h"
#include "rpc/secure_socket.h"
#include "tests/fuzz/harness.h"

namespace redfs::fuzz {
namespace {

// Returns whether there is a batch.
bool Decode(std::string_view bytes) {
  const absl::StatusOr<BatchHeader> batch = TakeBatchHeader(bytes);
  if (!batch.ok()) return false;
  REDFS_CHECK(batch->control_bytes <= kMaxControlBytes);
  for (uint32_t left = batch->frames; left > 0; --left) {
    const std::string_view before = bytes;
    const absl::StatusOr<Frame> frame = TakeFrame(bytes);
    if (!frame.ok()) break;
    REDFS_CHECK(frame->header.payload_bytes <= kMaxPayloadBytes);
    REDFS_CHECK(frame->message == before.substr(sizeof(FrameHeader), frame->header.message_bytes));
    REDFS_CHECK(bytes.size() == before.size() - sizeof(FrameHeader) - frame->message.size());
  }
  return true;
}

class Echo final : public Service {
 public:
  Task<> Feed(std::string bytes) {
    Fd fd(socket(AF_INET, SOCK_STREAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0));
    const int raw_fd = fd.get();
    const sockaddr_in target{AF_INET, htons(address_.port), {htonl(INADDR_LOOPBACK)}};
    REDFS_CHECK(connect(raw_fd, reinterpret_cast<const sockaddr*>(&target), sizeof target) == 0 ||
                errno == EINPROGRESS);
    SecureSocket peer(std::move(fd), "echo");
    const absl::Status greeted = co_await peer.Handshake(tls_, SecureSocket::Role::kClient, false);
    REDFS_CHECK(greeted.ok());
    closed_ = false;
    iovec piece{bytes.data(), bytes.size()};
    peer.Send({&piece, 1}).IgnoreError();
    shutdown(raw_fd, SHUT_WR);
    while (!closed_ || pool_->used_bytes() > 0) co_await Yield();
  }

 private:
  Task<absl::StatusOr<Reply>> Handle(Request request) override {
    if (request.method % 2 == 1) {  // So that the input can hold a reply.
      Transfer transfer{.receive = {request.payload.span()}};
      CO_ASSIGN_OR_RETURN(request.message, co_await request.connection->Call(0, "", &transfer));
    }
    Reply reply{request.message, {request.payload}};
    co_return reply;
  }

  void OnClosed(Connection& /*connection*/) override { closed_ = true; }

  const TransportOptions options_{.key = ClusterKey::Generate()};
  const TlsContext tls_{options_.key};
  const std::unique_ptr<BufferPool> pool_ = BufferPool::Create(BufferPool::kMinBudgetBytes).value();
  const std::unique_ptr<Transport> transport_ = Transport::Tcp(options_, pool_.get());
  const Address address_ = transport_->Listen({"127.0.0.1", 0}, *this).value();
  bool closed_ = false;
};

}  // namespace
}  // namespace redfs::fuzz

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  redfs::Loop& loop = redfs::fuzz::FuzzLoop();
  static auto* const echo = new redfs::fuzz::Echo;
  std::string bytes(reinterpret_cast<const char*>(data), size);
  if (!redfs::fuzz::Decode(bytes)) return 0;
  bytes.resize(std::max(size, redfs::kPrefixBytes));  // Less is never decoded.
  loop.Run(echo->Feed(std::move(bytes)));
  return 0;
}

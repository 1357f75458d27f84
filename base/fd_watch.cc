#include "base/fd_watch.h"

#include <liburing.h>
#include <poll.h>

namespace redfs {

// One multishot poll, armed when somebody first waits.
class FdWatch::Poll final : public IoCompletion {
 public:
  Poll(int fd, unsigned events) : fd_(fd), events_(events) {}

  Condition::Awaiter Wait() {
    if (!std::exchange(armed_, true)) {
      io_uring_prep_poll_multishot(Loop::Current().NewSubmission(this), fd_, events_);
    }
    return ready_.Wait();
  }

  void Wake() { ready_.NotifyAll(); }

  void Abandon() {
    if (!armed_) {
      delete this;
      return;
    }
    abandoned_ = true;
    io_uring_prep_cancel(Loop::Current().NewSubmission(nullptr), this, 0);
  }

 private:
  void OnComplete(int /*result*/, uint32_t flags) override {
    armed_ = (flags & IORING_CQE_F_MORE) != 0;
    Wake();
    if (abandoned_ && !armed_) delete this;
  }

  int fd_;
  unsigned events_;
  bool armed_ = false;
  bool abandoned_ = false;
  Condition ready_;
};

FdWatch::FdWatch(int fd) : readable_(new Poll(fd, POLLIN)), writable_(new Poll(fd, POLLOUT)) {}

FdWatch::~FdWatch() {
  readable_->Abandon();
  writable_->Abandon();
}

Condition::Awaiter FdWatch::Readable() { return readable_->Wait(); }

Condition::Awaiter FdWatch::Writable() { return writable_->Wait(); }

void FdWatch::Wake() {
  readable_->Wake();
  writable_->Wake();
}

}  // namespace redfs

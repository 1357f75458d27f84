#include "server/meta/sessions.h"

#include <algorithm>

#include "base/log.h"
#include "base/metrics.h"
#include "proto/meta_wire.h"
#include "server/meta/keys.h"

namespace redfs::meta {
namespace {

using std::chrono::milliseconds;

Counter recalls("meta_recalls_total");
Counter fences("meta_fences_total");

// Data nodes are told of a fence for this long. Beyond that, epochs alone shut the mount out.
constexpr int64_t kFenceSeconds = 24 * 60 * 60;
constexpr size_t kMaxFenced = 4096;

constexpr uint64_t kMaxIoTimeoutMs = uint64_t{365} * 24 * 60 * 60 * 1000;

absl::Status NotAttached() { return absl::UnavailableError("the connection carries no lease"); }

Task<> CallMount(std::shared_ptr<Session> session, std::string request,
                 std::shared_ptr<std::optional<wire::RecallReply>> answer) {
  const std::shared_ptr<Connection> connection = session->connection;
  const auto reply = co_await connection->Call(wire::MOUNT_RECALL, std::move(request), nullptr);
  if (!reply.ok() || !answer->emplace().ParseFromString(*reply)) {
    answer->reset();
    connection->Close();  // The mount drops its caches before it attaches again.
  }
  session->changed.NotifyAll();
}

}  // namespace

absl::Status Caller::CheckCurrent() const {
  return session->connection == connection ? absl::OkStatus() : NotAttached();
}

Task<absl::Status> Sessions::Load() {
  CO_ASSIGN_OR_RETURN(const auto stored, co_await ScanOnce(store_, keys::AllMounts(), SIZE_MAX));
  for (const KeyValue& pair : stored) {
    CO_ASSIGN_OR_RETURN(const auto record, ParseRecord<wire::MountRecord>(pair.value));
    const MountId id = keys::IdOfMount(pair.key);
    if (record.has_fenced_at()) {
      fenced_.push_back({FromWire(record.fenced_at()), id});
      continue;
    }
    auto session = std::make_shared<Session>();
    session->id = id;
    session->io_timeout = milliseconds(record.io_timeout_ms());
    session->expires_at = Clock::now() + milliseconds(record.lease_ms());
    grace_ends_at_ = std::max(grace_ends_at_, session->expires_at);
    session->stored_as_live = record.lease_ms() > 0;
    if (session->stored_as_live) awaited_.insert(id);
    sessions_.emplace(id, std::move(session));
    absent_.insert(id);
  }
  std::ranges::sort(fenced_, {}, &FencedMount::at);
  Tick();
  if (in_grace()) LogInfo("changes wait until {} mounts are back or expire", awaited_.size());
  co_return absl::OkStatus();
}

Task<> Sessions::Stop() {
  stopping_ = true;
  tick_.Cancel();
  while (!by_connection_.empty()) Disconnect(*by_connection_.begin()->second);
  for (const auto& [id, session] : sessions_) session->changed.NotifyAll();
  grace_changed_.NotifyAll();
  co_await calls_.Join();
}

absl::StatusOr<std::optional<Caller>> Sessions::Attach(const wire::AttachRequest& request,
                                                       std::shared_ptr<Connection> connection) {
  const MountId id{request.mount()};
  if (stopping_ || connection->closed()) return NotAttached();
  if (by_connection_.contains(connection.get())) {
    return absl::InvalidArgumentError("the connection already carries a lease");
  }
  if (!sessions_.contains(id)) {
    if (!request.is_new() || std::ranges::count(fenced_, id, &FencedMount::id) > 0)
      return std::nullopt;
    sessions_.emplace(id, std::make_shared<Session>()).first->second->id = id;
  }
  const std::shared_ptr<Session> session = Get(id);
  if (session->state != Session::State::kLive) return std::nullopt;
  if (request.attempt() <= session->attempt) return NotAttached();

  Disconnect(*session);
  session->io_timeout = milliseconds(std::min(request.io_timeout_ms(), kMaxIoTimeoutMs));
  session->attempt = request.attempt();
  session->connection = connection;
  by_connection_.emplace(connection.get(), session);
  Renew(*session);
  session->changed.NotifyAll();
  return Caller{session, std::move(connection)};
}

Task<absl::Status> Sessions::Store(Session& session) {
  if (session.state != Session::State::kLive) co_return absl::OkStatus();
  session.stored_as_live = !session.expired();
  wire::MountRecord record;
  if (session.stored_as_live) record.set_lease_ms(std::chrono::ceil<milliseconds>(lease_).count());
  record.set_io_timeout_ms(std::chrono::ceil<milliseconds>(session.io_timeout).count());
  co_return co_await PutOnce(store_, keys::Mount(session.id), record.SerializeAsString());
}

void Sessions::Detach(const Connection& connection) {
  const auto attached = by_connection_.extract(&connection);
  if (attached.empty()) return;
  attached.mapped()->connection = nullptr;
  attached.mapped()->changed.NotifyAll();
}

void Sessions::Disconnect(Session& session) {
  const std::shared_ptr<Connection> connection = session.connection;
  if (connection == nullptr) return;
  Detach(*connection);
  connection->Close();
}

absl::StatusOr<Caller> Sessions::CallerOn(const std::shared_ptr<Connection>& connection) const {
  const auto attached = by_connection_.find(connection.get());
  if (attached == by_connection_.end()) return NotAttached();
  return Caller{attached->second, connection};
}

Task<> Sessions::AwaitGraceEnd() {
  while (in_grace() && !stopping_) co_await grace_changed_.WaitFor(grace_ends_at_ - Clock::now());
}

void Sessions::NoteReclaimed(MountId mount) {
  awaited_.erase(mount);
  if (absent_.erase(mount) > 0 && awaited_.empty()) grace_changed_.NotifyAll();
}

Task<absl::Status> Sessions::FenceAbsent() {
  while (!absent_.empty()) {
    if (stopping_) co_return NotAttached();
    const std::shared_ptr<Session> session = Get(*absent_.begin());
    if (MayFence(*session)) {
      CO_RETURN_IF_ERROR(co_await Fence(session, "it missed the grace period"));
    } else {
      co_await grace_changed_.WaitFor(session->time_left());  // It is reclaiming just now.
    }
  }
  co_return absl::OkStatus();
}

Task<std::optional<wire::RecallReply>> Sessions::Recall(std::shared_ptr<Session> session,
                                                        wire::RecallRequest request) {
  const uint64_t attempt = session->attempt;
  const auto answer = std::make_shared<std::optional<wire::RecallReply>>();
  Send(session, request, answer);
  while (!*answer && session->attempt == attempt && session->state == Session::State::kLive &&
         !session->expired() && !stopping_) {
    co_await session->changed.WaitFor(session->time_left());
  }
  co_return std::move(*answer);
}

void Sessions::Tell(const std::shared_ptr<Session>& session, const wire::RecallRequest& request) {
  Send(session, request, std::make_shared<std::optional<wire::RecallReply>>());
}

void Sessions::Send(const std::shared_ptr<Session>& session, const wire::RecallRequest& request,
                    Answer answer) {
  if (session->connection == nullptr) return;
  recalls.Add();
  calls_.Spawn(CallMount(session, request.SerializeAsString(), std::move(answer)));
}

bool Sessions::MayFence(const Session& session) {
  ExcuseStall();
  return session.expired();
}

void Sessions::Tick() {
  ExcuseStall();
  tick_.Set(lease_ / 4, [this] { Tick(); });
}

// Nobody could renew while this process stood still, so the leases that were live start afresh. A
// stall that is too short to notice costs nothing: mounts renew with three quarters to spare.
void Sessions::ExcuseStall() {
  const Instant last = std::exchange(awake_at_, Clock::now());
  if (awake_at_ - last < lease_ / 2) return;
  for (const auto& [id, session] : sessions_) {
    if (session->expires_at > last) {
      session->expires_at = std::max(session->expires_at, awake_at_ + lease_);
    }
  }
}

Task<absl::Status> Sessions::Leave(std::shared_ptr<Session> session) {
  if (session->connection != nullptr) Detach(*session->connection);
  return End(std::move(session), /*fence=*/false);
}

Task<absl::Status> Sessions::Fence(std::shared_ptr<Session> session, std::string reason) {
  if (session->state == Session::State::kLive) {
    LogWarning("fencing mount {:016x}, whose lease has expired: {}", Raw(session->id), reason);
    fences.Add();
  }
  Disconnect(*session);
  co_return co_await End(session, /*fence=*/true);
}

Task<absl::Status> Sessions::End(std::shared_ptr<Session> session, bool fence) {
  while (session->state == Session::State::kEnding) co_await session->changed.Wait();
  if (session->state == Session::State::kEnded) co_return absl::OkStatus();
  session->state = Session::State::kEnding;
  const absl::Status stored = co_await StoreEnd(session->id, fence);
  session->state = stored.ok() ? Session::State::kEnded : Session::State::kLive;
  session->changed.NotifyAll();
  CO_RETURN_IF_ERROR(stored);
  if (fence) fenced_.push_back({Timestamp::Now(), session->id});
  on_ended_(session->id);
  NoteReclaimed(session->id);
  sessions_.erase(session->id);
  co_return absl::OkStatus();
}

Task<absl::Status> Sessions::StoreEnd(MountId mount, bool fence) {
  CO_ASSIGN_OR_RETURN(auto results, co_await ScanOnce(store_, keys::ResultsOf(mount), SIZE_MAX));
  std::vector<KeyValue> puts;
  std::vector<std::string> deletes;
  deletes.reserve(results.size() + 1);
  for (KeyValue& result : results) deletes.push_back(std::move(result.key));
  if (fence) {
    wire::MountRecord record;
    *record.mutable_fenced_at() = ToWire(Timestamp::Now());
    puts.push_back({keys::Mount(mount), record.SerializeAsString()});
  } else {
    deletes.push_back(keys::Mount(mount));
  }
  co_return co_await WriteOnce(store_, std::move(puts), std::move(deletes));
}

Task<absl::Status> Sessions::Sweep() {
  std::vector<std::shared_ptr<Session>> expired;
  for (const auto& entry : sessions_) {
    if (MayFence(*entry.second)) expired.push_back(entry.second);
  }
  for (const std::shared_ptr<Session>& session : expired) {
    if (session->time_left() + session->io_timeout < Duration::zero()) {
      CO_RETURN_IF_ERROR(co_await Fence(session, "it has been gone for its io_timeout"));
    } else if (session->expired() && session->stored_as_live) {
      Disconnect(*session);  // So that it cannot renew without being stored as live again.
      CO_RETURN_IF_ERROR(co_await Store(*session));
    }
  }

  const int64_t oldest = Timestamp::Now().seconds - kFenceSeconds;
  std::vector<std::string> deletes;
  while (!fenced_.empty() && (fenced_.size() > kMaxFenced || fenced_.front().at.seconds < oldest)) {
    deletes.push_back(keys::Mount(fenced_.front().id));
    fenced_.pop_front();
  }
  co_return co_await DeleteOnce(store_, std::move(deletes));
}

std::vector<MountId> Sessions::Fenced() const {
  std::vector<MountId> ids;
  ids.reserve(fenced_.size());
  for (const FencedMount& mount : fenced_) ids.push_back(mount.id);
  return ids;
}

}  // namespace redfs::meta

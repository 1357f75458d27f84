#include "meta_client/meta_client.h"

#include <sys/stat.h>

#include <algorithm>

#include "base/metrics.h"
#include "meta_client/held_delegations.h"
#include "meta_client/held_locks.h"
#include "meta_client/kernel_recalls.h"
#include "meta_client/sibling_prefetch.h"
#include "proto/names.h"
#include "proto/upkeep.pb.h"

namespace redfs::meta_client {
namespace {

// Of names and attributes.
Counter cache_hits("meta_client_cache_hits_total");
Counter cache_misses("meta_client_cache_misses_total");

constexpr Duration kMaxKernelTrust = std::chrono::seconds(1);

wire::Xattr XattrMessage(InodeId inode, std::string name) {
  wire::Xattr xattr;
  xattr.set_inode(Raw(inode));
  xattr.set_name(std::move(name));
  return xattr;
}

class Client final : public MetaClient, private Tenant {
 public:
  Client(const MetaClientOptions& options, const TransportOptions& transport)
      : lease_(options, transport, *this),
        cache_(options.cache_bytes,
               [this](const wire::ReturnRequest& back) { lease_.Post(wire::META_RETURN, back); }) {
    for (uint32_t slot = kMaxChangeSlots; slot > 0; --slot) free_slots_.push_back(slot - 1);
  }

  Task<absl::Status> Attach() { return lease_.Start(); }

  Task<> Stop() override {
    co_await lease_.Stop();
    while (changes_in_flight_ > 0) co_await slot_freed_.Wait();
    co_await delegations_.Stop();
    co_await kernel_.Stop();
    co_await siblings_.Stop();
  }

  void SetKernelCache(KernelCache* cache) override { kernel_.SetKernel(cache); }

  Task<absl::StatusOr<InodeView>> Lookup(InodeId directory, std::string name) override {
    CO_RETURN_IF_ERROR(CheckName(name));
    if (const std::optional<Duration> trust = Trust()) {
      const std::optional<InodeId> inode = cache_.Resolve(directory, name);
      if (inode == InodeId{}) {
        cache_hits.Add();
        co_return no_such_name_;
      }
      if (std::optional<InodeView> view = inode ? cache_.View(*inode, *trust) : std::nullopt) {
        cache_hits.Add();
        view->name_valid_for = view->attributes_valid_for;
        co_return *view;
      }
    }
    cache_misses.Add();
    co_return co_await AskForName(directory, name);
  }

  Task<absl::StatusOr<InodeView>> GetAttributes(InodeId inode) override {
    if (const std::optional<Duration> trust = Trust()) {
      if (const std::optional<InodeView> view = cache_.View(inode, *trust)) {
        cache_hits.Add();
        co_return *view;
      }
    }
    cache_misses.Add();
    CO_ASSIGN_OR_RETURN(const wire::Inode reply, co_await AskForInode(inode));
    co_return ViewOfReply(reply, InodeId{}, {});
  }

  std::optional<std::pair<InodeId, std::string>> CachedName(InodeId inode) const override {
    return cache_.NameOf(inode);
  }

  Task<absl::StatusOr<InodeView>> SetAttributes(InodeId inode, AttributeChange change) override {
    wire::ChangeRequest request;
    wire::SetAttributes& set = *request.mutable_set_attributes();
    set.set_inode(Raw(inode));
    if (change.permissions) set.set_permissions(*change.permissions);
    if (change.uid) set.set_uid(*change.uid);
    if (change.gid) set.set_gid(*change.gid);
    if (change.atime) *set.mutable_atime() = ToWire(*change.atime);
    if (change.mtime) *set.mutable_mtime() = ToWire(*change.mtime);
    return ChangeAndView(std::move(request), InodeId{}, {});
  }

  Task<absl::StatusOr<InodeView>> Create(InodeId directory, std::string name,
                                         NewInode inode) override {
    wire::ChangeRequest request;
    wire::Create& create = *request.mutable_create();
    create.set_directory(Raw(directory));
    create.set_name(name);
    create.set_mode(inode.mode);
    create.set_umask(inode.umask);
    create.set_uid(inode.uid);
    create.set_gid(inode.gid);
    create.set_rdev(inode.rdev);
    create.set_symlink_target(std::move(inode.symlink_target));
    create.set_delegate(inode.delegate);
    return ChangeAndView(std::move(request), directory, std::move(name));
  }

  Task<absl::StatusOr<InodeView>> Link(InodeId inode, InodeId directory,
                                       std::string name) override {
    wire::ChangeRequest request;
    wire::Name& link = *request.mutable_link();
    link.set_inode(Raw(inode));
    link.set_directory(Raw(directory));
    link.set_name(name);
    return ChangeAndView(std::move(request), directory, std::move(name));
  }

  Task<absl::Status> Unlink(InodeId directory, std::string name) override {
    return Remove(directory, std::move(name), /*is_directory=*/false);
  }

  Task<absl::Status> RemoveDirectory(InodeId directory, std::string name) override {
    return Remove(directory, std::move(name), /*is_directory=*/true);
  }

  Task<absl::Status> Rename(RenameRequest what) override {
    wire::ChangeRequest request;
    wire::Rename& rename = *request.mutable_rename();
    rename.set_from_directory(Raw(what.from_directory));
    rename.set_from_name(std::move(what.from_name));
    rename.set_to_directory(Raw(what.to_directory));
    rename.set_to_name(std::move(what.to_name));
    rename.set_flags(what.flags);
    return ChangeOnly(std::move(request));
  }

  Task<absl::StatusOr<std::string>> ReadLink(InodeId inode) override {
    CO_ASSIGN_OR_RETURN(InodeFacts facts, co_await FactsOf(inode));
    if (!S_ISLNK(facts.attributes.mode)) co_return ErrnoError(EINVAL, "not a symbolic link");
    co_return std::move(facts.symlink_target);
  }

  Task<absl::StatusOr<DirectoryPage>> ReadDirectory(InodeId directory, uint64_t cookie) override {
    if (cookie < kFirstCookie) cookie = 0;
    if (const std::optional<Duration> trust = Trust()) {
      if (auto page = cache_.List(directory, cookie, *trust)) co_return *std::move(page);
    }
    wire::ListRequest request;
    request.set_directory(Raw(directory));
    request.set_cookie(cookie);
    while (true) {
      const Ticket ticket = cache_.recent().Begin();
      CO_ASSIGN_OR_RETURN(const auto reply,
                          co_await lease_.Call<wire::ListReply>(wire::META_LIST, request));
      cache_.Put(ticket, reply.directory());
      DirectoryPage page{.parent = InodeId{reply.directory().record().parent()},
                         .last = reply.last()};
      bool overtaken = false;
      for (const wire::ListEntry& entry : reply.entries()) {
        cache_.PutEntry(ticket, directory, entry.name(), entry.inode());
        overtaken |= Overtaken(ticket, entry.inode());
        const InodeView view = ViewOfReply(entry.inode(), directory, entry.name());
        page.entries.push_back({entry.name(), NameCookie(entry.name()), view});
      }
      if (!overtaken) co_return page;
    }
  }

  Task<absl::StatusOr<std::string>> GetXattr(InodeId inode, std::string name) override {
    CO_ASSIGN_OR_RETURN(const InodeFacts facts, co_await FactsOf(inode));
    if (name == kPolicyXattr) co_return facts.policy;
    if (std::ranges::count(facts.xattr_names, name) == 0) co_return no_such_xattr_;
    const wire::Xattr request = XattrMessage(inode, std::move(name));
    CO_ASSIGN_OR_RETURN(auto reply,
                        co_await lease_.Call<wire::Xattr>(wire::META_GET_XATTR, request));
    co_return std::move(*reply.mutable_value());
  }

  Task<absl::StatusOr<std::vector<std::string>>> ListXattrs(InodeId inode) override {
    CO_ASSIGN_OR_RETURN(InodeFacts facts, co_await FactsOf(inode));
    co_return std::move(facts.xattr_names);
  }

  Task<absl::Status> SetXattr(InodeId inode, std::string name, std::string value,
                              int flags) override {
    wire::ChangeRequest request;
    wire::Xattr& xattr = *request.mutable_set_xattr() = XattrMessage(inode, std::move(name));
    xattr.set_value(std::move(value));
    xattr.set_flags(flags);
    return ChangeOnly(std::move(request));
  }

  Task<absl::Status> RemoveXattr(InodeId inode, std::string name) override {
    wire::ChangeRequest request;
    *request.mutable_remove_xattr() = XattrMessage(inode, std::move(name));
    return ChangeOnly(std::move(request));
  }

  // Whatever is cached implies a hold at the server; otherwise the call asks for one.
  Task<absl::StatusOr<InodeView>> Pin(InodeId inode) override {
    cache_.Pin(inode);
    absl::StatusOr<InodeView> view = co_await GetAttributes(inode);
    if (!view.ok()) cache_.Unpin(inode);
    co_return view;
  }

  void Unpin(InodeId inode) override { cache_.Unpin(inode); }

  Task<absl::StatusOr<LayoutRange>> FetchLayout(InodeId inode, uint64_t offset,
                                                bool fresh) override {
    if (const std::string* cached = cache_.SmallLayout(inode); cached && !fresh && lease_.valid()) {
      CO_ASSIGN_OR_RETURN(const auto content, ParseMessage<wire::Content>(*cached));
      co_return FromWire(content);
    }
    if (fresh) cache_.DropSmallLayout(inode);
    wire::LayoutRequest request;
    request.set_inode(Raw(inode));
    request.set_offset(offset);
    if (!fresh && cache_.VersionOf(inode)) {
      // A standby's answer counts if it is of the version that the lease vouches for.
      const std::optional<std::string> answer =
          co_await lease_.AskStandby(wire::META_LAYOUT, request);
      wire::Content content;
      if (answer && content.ParseFromString(*answer) && lease_.valid() &&
          cache_.VersionOf(inode) == DataVersion{content.file().version()}) {
        co_return FromWire(content);
      }
    }
    while (true) {
      const Ticket ticket = cache_.recent().Begin();
      CO_ASSIGN_OR_RETURN(const auto content,
                          co_await lease_.Call<wire::Content>(wire::META_LAYOUT, request));
      const DataVersion version{content.file().version()};
      if (!cache_.recent().Overtaken(ticket, inode, version)) co_return FromWire(content);
    }
  }

  Task<absl::StatusOr<Delegation>> AcquireDelegation(InodeId inode) override {
    const bool lost_before = locks_.Lost(inode);
    CO_ASSIGN_OR_RETURN(const InodeFacts facts, co_await FactsOf(inode));
    CO_ASSIGN_OR_RETURN(const auto policy, ParseMessage<wire::Policy>(facts.policy));
    CO_ASSIGN_OR_RETURN(Delegation delegation, co_await delegations_.Acquire(inode));
    delegation.policy = FromWire(policy);
    if (lost_before || !locks_.Lost(inode)) co_return delegation;
    delegations_.Release(inode);
    co_return ErrnoError(EIO, "a lock on the file was lost while the mount was cut off");
  }
  void ReleaseDelegation(InodeId inode) override { delegations_.Release(inode); }
  void OnDelegationRecalled(std::function<void(InodeId)> handler) override {
    delegations_.SetRecallHandler(std::move(handler));
  }
  void OnBytesMoved(std::function<void(InodeId)> handler) override {
    on_moved_ = std::move(handler);
  }
  Task<absl::StatusOr<FileState>> Commit(InodeId inode, Epoch epoch, FileDelta delta) override {
    return delegations_.Commit(inode, epoch, std::move(delta));
  }

  Task<absl::Status> SetLock(InodeId inode, FileLock lock, LockWaitId wait) override {
    return locks_.Set(inode, lock, wait);
  }
  void InterruptLockWait(LockWaitId wait) override { locks_.Interrupt(wait); }
  Task<absl::StatusOr<std::optional<FileLock>>> TestLock(InodeId inode, FileLock lock) override {
    return locks_.Test(inode, lock);
  }
  bool HoldsLock(InodeId inode, LockKind kind, uint64_t owner) const override {
    return locks_.Holds(inode, kind, owner);
  }
  bool LostLock(InodeId inode) const override { return locks_.Lost(inode); }

  Task<absl::StatusOr<ClusterMap>> FetchClusterMap() override {
    const wire::Empty request;
    const CallOptions options{.background = true};
    CO_ASSIGN_OR_RETURN(const auto map, co_await lease_.Call<wire::ClusterMap>(
                                            wire::META_CLUSTER_MAP, request, options));
    co_return FromWire(map);
  }

  void ReportDamage(const DamageReport& report) override {
    wire::DamageReport message;
    message.set_inode(Raw(report.inode));
    *message.mutable_group() = ToWire(report.group);
    *message.mutable_range()->mutable_shard() = ToWire(report.shard);
    message.mutable_range()->set_offset(report.offset);
    message.mutable_range()->set_length(report.length);
    lease_.Post(wire::META_REPORT_DAMAGE, message);
  }

 private:
  struct Changed {
    Ticket ticket{};
    wire::ChangeReply reply;
  };

  // How long the kernel may keep what the cache says. Empty if the cache cannot be used at all.
  std::optional<Duration> Trust() const {
    const Duration left = lease_.time_left();
    if (left <= Duration::zero()) return std::nullopt;
    if (!kernel_.has_kernel() || !lease_.attached()) return Duration::zero();
    return std::min(left, kMaxKernelTrust);
  }

  InodeView ViewOfReply(const wire::Inode& inode, InodeId directory, const std::string& name) {
    return cache_.ViewOfReply(inode, directory, name, Trust().value_or(Duration::zero()));
  }

  bool Overtaken(Ticket ticket, const wire::Inode& inode) {
    const DataVersion version{inode.content().file().version()};
    return inode.has_content() && cache_.recent().Overtaken(ticket, InodeId{inode.id()}, version);
  }

  Task<absl::StatusOr<InodeView>> AskForName(InodeId directory, const std::string& name) {
    wire::LookupRequest request;
    request.set_directory(Raw(directory));
    request.set_name(name);
    while (true) {
      const Ticket ticket = cache_.recent().Begin();
      CO_ASSIGN_OR_RETURN(const auto reply,
                          co_await lease_.Call<wire::LookupReply>(wire::META_LOOKUP, request));
      if (!reply.has_found()) {
        cache_.PutAbsence(ticket, reply.directory(), name);
        co_return no_such_name_;
      }
      cache_.PutEntry(ticket, directory, name, reply.found());
      siblings_.NoteMiss(directory);
      if (!Overtaken(ticket, reply.found())) co_return ViewOfReply(reply.found(), directory, name);
    }
  }

  Task<absl::StatusOr<wire::Inode>> AskForInode(InodeId inode) {
    wire::InodeRequest request;
    request.set_inode(Raw(inode));
    request.set_pin(cache_.pinned(inode));
    while (true) {
      const Ticket ticket = cache_.recent().Begin();
      CO_ASSIGN_OR_RETURN(auto reply,
                          co_await lease_.Call<wire::Inode>(wire::META_GET_INODE, request));
      cache_.Put(ticket, reply);
      if (!Overtaken(ticket, reply)) co_return reply;
    }
  }

  Task<absl::StatusOr<InodeFacts>> FactsOf(InodeId inode) {
    if (const InodeFacts* facts = cache_.Facts(inode); facts && lease_.valid()) co_return *facts;
    CO_ASSIGN_OR_RETURN(const wire::Inode reply, co_await AskForInode(inode));
    co_return InodeFacts::Of(reply);
  }

  Task<absl::StatusOr<Changed>> Change(wire::ChangeRequest& request) {
    ++changes_in_flight_;
    while (free_slots_.empty()) co_await slot_freed_.Wait();
    request.set_slot(free_slots_.back());
    free_slots_.pop_back();
    request.set_sequence(++changes_);
    const Ticket ticket = cache_.recent().Begin();
    const CallOptions options{.changes_state = true};
    auto reply = co_await lease_.Call<wire::ChangeReply>(wire::META_CHANGE, request, options);
    free_slots_.push_back(request.slot());
    --changes_in_flight_;
    slot_freed_.NotifyAll();
    CO_RETURN_IF_ERROR(reply.status());
    if (reply->delegated()) delegations_.AdoptFirst(ticket, InodeId{reply->subject()});
    cache_.PutChange(ticket, *reply);
    co_return Changed{ticket, *std::move(reply)};
  }

  Task<absl::Status> ChangeOnly(wire::ChangeRequest request) {
    co_return (co_await Change(request)).status();
  }

  Task<absl::StatusOr<InodeView>> ChangeAndView(wire::ChangeRequest request, InodeId directory,
                                                std::string name) {
    CO_ASSIGN_OR_RETURN(const Changed changed, co_await Change(request));
    const InodeId subject{changed.reply.subject()};
    for (const wire::Inode& inode : changed.reply.changed()) {
      if (inode.id() == Raw(subject) && !Overtaken(changed.ticket, inode)) {
        co_return ViewOfReply(inode, directory, name);
      }
    }
    co_return co_await GetAttributes(subject);
  }

  Task<absl::Status> Remove(InodeId directory, std::string name, bool is_directory) {
    wire::ChangeRequest request;
    wire::Remove& remove = *request.mutable_remove();
    remove.set_directory(Raw(directory));
    remove.set_name(std::move(name));
    remove.set_is_directory(is_directory);
    return ChangeOnly(std::move(request));
  }

  Instant KernelCachesExpireAt() const override { return cache_.kernel_trusts_until(); }

  void Reclaim(wire::AttachRequest& request) override {
    cache_.Clear();
    for (const InodeId inode : cache_.Pinned()) request.add_pins(Raw(inode));
    delegations_.Reclaim(request);
    locks_.Reclaim(request);
  }

  void OnAttachReply(const wire::AttachReply& reply) override {
    delegations_.OnAttachReply(reply);
    locks_.OnAttachReply(reply);
  }

  void ShedGrants() override { cache_.Shed(); }

  Task<wire::RecallReply> OnRecall(wire::RecallRequest request) override {
    wire::RecallReply reply;
    for (const wire::Revocation& revoked : request.revoked()) {
      cache_.Revoke(InodeId{revoked.inode()}, revoked.rights());
    }
    for (const wire::Name& name : request.removed()) cache_.RemoveName(name);
    for (const uint64_t inode : request.unlinked()) {
      if (cache_.GiveUpUnlinked(InodeId{inode})) {
        delegations_.ForgetIdle(InodeId{inode});
      } else {
        reply.add_still_open(inode);
      }
    }
    if (request.has_delegation()) {
      const wire::Delegation& wanted = request.delegation();
      delegations_.OnRecall(InodeId{wanted.inode()}, Epoch{wanted.epoch()}, request.urgent());
    }
    if (const InodeId moved{request.moved()}; moved != InodeId{}) {
      cache_.DropSmallLayout(moved);
      if (on_moved_) on_moved_(moved);
    }
    co_await kernel_.PassOn(request);
    co_return reply;
  }

  Lease lease_;
  InodeCache cache_;
  HeldDelegations delegations_{lease_, cache_};
  HeldLocks locks_{lease_};
  KernelRecalls kernel_{cache_};
  SiblingPrefetch siblings_{lease_, cache_};
  std::function<void(InodeId)> on_moved_;

  std::vector<uint32_t> free_slots_;
  Condition slot_freed_;
  uint64_t changes_ = 0;
  size_t changes_in_flight_ = 0;

  // Made once, because these are common answers on paths that must be fast.
  const absl::Status no_such_name_ = ErrnoError(ENOENT);
  const absl::Status no_such_xattr_ = ErrnoError(ENODATA);
};

}  // namespace
}  // namespace redfs::meta_client

namespace redfs {

Task<absl::StatusOr<std::unique_ptr<MetaClient>>> MetaClient::Start(
    MetaClientOptions options, const TransportOptions& transport) {
  auto client = std::make_unique<meta_client::Client>(options, transport);
  const absl::Status attached = co_await client->Attach();
  if (attached.ok()) co_return std::move(client);
  co_await client->Stop();
  co_return attached;
}

}  // namespace redfs

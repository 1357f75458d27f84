#include "server/meta/namespace_service.h"

#include <sys/stat.h>

#include "proto/meta_wire.h"
#include "server/meta/file_table.h"
#include "server/meta/keys.h"
#include "server/meta/name_tree.h"

namespace redfs::meta {
namespace {

Task<absl::Status> AddContent(Transaction& transaction, const std::vector<wire::Inode*>& inodes) {
  if (inodes.size() > 1) {
    std::vector<std::string> records;
    for (const wire::Inode* inode : inodes) records.push_back(keys::File(InodeId{inode->id()}));
    transaction.Prefetch(records);
  }
  for (wire::Inode* const inode : inodes) {
    const InodeId id{inode->id()};
    CO_ASSIGN_OR_RETURN(*inode->mutable_content(), co_await ReadContent(transaction, id));
  }
  co_return absl::OkStatus();
}

// Gives each regular file its content.
Task<absl::Status> AddContents(Stores& stores, const std::vector<wire::Inode*>& inodes) {
  std::vector<wire::Inode*> held;
  for (KvStore* const store : stores.files()) {
    held.clear();
    for (wire::Inode* const inode : inodes) {
      if (S_ISREG(inode->record().mode()) && &stores.FilesOf(InodeId{inode->id()}) == store) {
        held.push_back(inode);
      }
    }
    if (!held.empty()) CO_RETURN_IF_ERROR(co_await Transact(*store, AddContent, held));
  }
  co_return absl::OkStatus();
}

// The answer to a repeated change. Its mount has dropped its cache since, so needs no details.
Task<absl::StatusOr<wire::ChangeReply>> Repeat(Transaction& transaction, InodeId subject) {
  wire::ChangeReply reply;
  reply.set_subject(Raw(subject));
  if (subject != InodeId{}) {
    CO_ASSIGN_OR_RETURN(*reply.add_changed(), co_await ReadInode(transaction, subject));
  }
  co_return reply;
}

// Makes the change and stores its result, unless that has been done.
Task<absl::StatusOr<wire::ChangeReply>> ChangeOnce(Transaction& transaction, const Caller& caller,
                                                   const wire::ChangeRequest& request,
                                                   DataVersion version, Grants::Change& change,
                                                   Delegations& delegations) {
  const std::string key = keys::Result(caller.mount(), request.slot());
  CO_ASSIGN_OR_RETURN(const auto last, co_await GetRecord<wire::ResultRecord>(transaction, key));
  CO_RETURN_IF_ERROR(caller.CheckCurrent());
  if (last && last->sequence() > request.sequence()) {
    co_return absl::InvalidArgumentError("a change's sequence number has gone back");
  }
  if (last && last->sequence() == request.sequence()) {
    const InodeId subject{last->inode()};
    co_return co_await Repeat(transaction, subject);
  }

  CO_ASSIGN_OR_RETURN(wire::ChangeReply reply, co_await ChangeTree(transaction, request, version));
  CO_RETURN_IF_ERROR(caller.CheckCurrent());  // The reads may have suspended.
  wire::ResultRecord result;
  result.set_sequence(request.sequence());
  result.set_inode(reply.subject());
  PutRecord(transaction, key, result);

  for (const auto& inode : reply.changed()) change.Touch(InodeId{inode.id()}, wire::RIGHT_RECORD);
  for (const auto& name : reply.added()) change.Touch(InodeId{name.inode()}, wire::RIGHT_NAMES);
  for (const auto& name : reply.removed()) change.RemoveName(name);
  change.SendRecalls();
  if (reply.delegated()) delegations.GrantFirst(caller.mount(), InodeId{reply.subject()});
  co_return reply;
}

}  // namespace

Task<absl::StatusOr<wire::Content>> FetchLayout(Stores& stores,
                                                const wire::LayoutRequest& request) {
  const InodeId inode{request.inode()};
  const uint64_t offset = request.offset();
  CO_ASSIGN_OR_RETURN(wire::Content content,
                      co_await Transact(stores.FilesOf(inode), ReadLayout, inode, offset));
  // A file that has been erased must not pass for one that has never been written.
  if (content.file().version() == 0) {
    CO_RETURN_IF_ERROR((co_await Transact(stores.names(), ReadInode, inode)).status());
  }
  co_return content;
}

Task<absl::StatusOr<wire::LookupReply>> NamespaceService::Lookup(
    Caller caller, const wire::LookupRequest& request) {
  const Grants::Moment since = grants_.Now();
  CO_ASSIGN_OR_RETURN(wire::LookupReply reply, co_await Transact(names_, LookupName, request));
  const Inodes inodes(1, reply.has_found() ? reply.mutable_found() : reply.mutable_directory());
  CO_RETURN_IF_ERROR(co_await Complete(caller, inodes, since));
  co_return reply;
}

Task<absl::StatusOr<wire::Inode>> NamespaceService::GetInode(Caller caller,
                                                             const wire::InodeRequest& request) {
  const InodeId id{request.inode()};
  if (request.pin() && !grants_.Pin(caller.mount(), id)) co_return ErrnoError(ESTALE);
  const Grants::Moment since = grants_.Now();
  absl::StatusOr<wire::Inode> inode = co_await Transact(names_, ReadInode, id);
  if (ErrnoOf(inode.status()) == ESTALE) grants_.Return(caller.mount(), id);
  CO_RETURN_IF_ERROR(inode.status());
  const Inodes inodes(1, &*inode);
  CO_RETURN_IF_ERROR(co_await Complete(caller, inodes, since));
  co_return inode;
}

Task<absl::StatusOr<wire::ListReply>> NamespaceService::List(Caller caller,
                                                             const wire::ListRequest& request) {
  const Grants::Moment since = grants_.Now();
  CO_ASSIGN_OR_RETURN(wire::ListReply reply, co_await Transact(names_, ListDirectory, request));
  Inodes inodes(1, reply.mutable_directory());
  for (wire::ListEntry& entry : *reply.mutable_entries()) inodes.push_back(entry.mutable_inode());
  CO_RETURN_IF_ERROR(co_await Complete(caller, inodes, since));
  co_return reply;
}

Task<absl::StatusOr<wire::Xattr>> NamespaceService::GetXattr(Caller /*caller*/,
                                                             const wire::Xattr& request) {
  co_return co_await Transact(names_, ReadXattr, request);
}

Task<absl::StatusOr<wire::Content>> NamespaceService::GetLayout(
    Caller /*caller*/, const wire::LayoutRequest& request) {
  co_return co_await FetchLayout(stores_, request);
}

Task<absl::StatusOr<wire::ChangeReply>> NamespaceService::Change(
    Caller caller, const wire::ChangeRequest& request) {
  if (request.slot() >= kMaxChangeSlots) co_return absl::InvalidArgumentError("no such slot");
  co_await sessions_.AwaitGraceEnd();
  // A repeat must not return while the first attempt still waits for its recalls.
  Session& session = *caller.session;
  while (!session.busy_slots.insert(request.slot()).second) co_await session.changed.Wait();
  absl::StatusOr<wire::ChangeReply> reply = co_await ChangeInSlot(caller, request);
  session.busy_slots.erase(request.slot());
  if (!caller.CheckCurrent().ok()) session.changed.NotifyAll();
  co_return reply;
}

Task<absl::StatusOr<wire::ChangeReply>> NamespaceService::ChangeInSlot(
    const Caller& caller, const wire::ChangeRequest& request) {
  DataVersion version{};
  if (request.set_attributes().has_mtime()) {
    const InodeId inode{request.set_attributes().inode()};
    CO_ASSIGN_OR_RETURN(const wire::FileRecord file,
                        co_await Transact(stores_.FilesOf(inode), ReadFile, inode));
    version = DataVersion{file.version()};
  }

  const Grants::Moment since = grants_.Now();
  Grants::Change change(grants_, caller.mount());
  CO_ASSIGN_OR_RETURN(
      wire::ChangeReply reply,
      co_await Transact(names_, ChangeOnce, caller, request, version, change, delegations_));
  co_await change.AwaitRecalls();

  Inodes subject;
  for (wire::Inode& inode : *reply.mutable_changed()) {
    if (inode.id() == reply.subject()) subject.push_back(&inode);
    if (inode.record().links() == 0 && !reply.removed().empty()) {
      reaper_.NoteUnlinked(InodeId{inode.id()});
    }
  }
  if (!subject.empty()) CO_RETURN_IF_ERROR(co_await AddContents(stores_, subject));
  for (wire::Inode& inode : *reply.mutable_changed()) AddRights(caller, inode, since, &change);
  co_return reply;
}

Task<absl::Status> NamespaceService::Complete(const Caller& caller, const Inodes& inodes,
                                              Grants::Moment since) {
  CO_RETURN_IF_ERROR(co_await AddContents(stores_, inodes));
  for (wire::Inode* const inode : inodes) AddRights(caller, *inode, since, nullptr);
  co_return absl::OkStatus();
}

void NamespaceService::AddRights(const Caller& caller, wire::Inode& inode, Grants::Moment since,
                                 const Grants::Change* own) {
  const InodeId id{inode.id()};
  uint32_t wanted = wire::RIGHT_NAMES | wire::RIGHT_RECORD;
  if (inode.has_content() && delegations_.AdmitReader(caller.mount(), id)) {
    wanted |= wire::RIGHT_CONTENT;
  }
  inode.set_rights(grants_.Grant(caller, id, wanted, since, own));
}

}  // namespace redfs::meta

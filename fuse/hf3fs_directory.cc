#include "fuse/hf3fs_directory.h"

#include <sys/stat.h>

#include <algorithm>
#include <charconv>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "fuse/calls.h"

namespace redfs::fuse {
namespace {

constexpr std::string_view kTopName = "3fs-virt";
constexpr std::string_view kLinksName = "iovs";
constexpr fuse_ino_t kTopNode = fuse_ino_t{1} << 63;
constexpr fuse_ino_t kLinksNode = kTopNode + 1;

using Table = fuse_lowlevel_ops;

const Table& RealCalls() {
  static const Table table = Operations();
  return table;
}

bool IsVirtual(fuse_ino_t node) { return node >= kTopNode; }

bool IsVirtual(fuse_ino_t directory, const char* name) {
  return IsVirtual(directory) || (directory == FUSE_ROOT_ID && name == kTopName);
}

// The id as a UUID, and ".b" and the block size if there is one.
std::string NameOf(const BufferLink& link) {
  std::string name;
  for (size_t i = 0; i < link.id.size(); ++i) {
    name += fmt::format("{}{:02x}", i == 4 || i == 6 || i == 8 || i == 10 ? "-" : "", link.id[i]);
  }
  return link.block_size == 0 ? name : fmt::format("{}.b{}", name, link.block_size);
}

std::optional<BufferLink> ParseName(std::string_view name) {
  std::string digits(name);
  std::erase(digits, '-');
  BufferLink link;
  const size_t suffix = 2 * link.id.size();
  if (digits.size() < suffix) return std::nullopt;
  for (size_t i = 0; i < link.id.size(); ++i) {
    std::from_chars(&digits[2 * i], &digits[2 * i + 2], link.id[i], 16);
  }
  if (digits.size() > suffix + 2) {
    std::from_chars(&digits[suffix + 2], digits.data() + digits.size(), link.block_size);
  }
  // Whatever failed to parse shows here.
  return NameOf(link) == name ? std::optional(link) : std::nullopt;
}

uid_t UserOf(fuse_req_t request) { return fuse_req_ctx(request)->uid; }

std::optional<BufferLink> FindLink(fuse_req_t request, const BufferLink::Id& id) {
  ControlHandler* handler = Channel::MountOf(request).control;
  return handler == nullptr ? std::nullopt : handler->FindBufferLink(UserOf(request), id);
}

std::optional<BufferLink> LinkNamed(fuse_req_t request, const char* name) {
  std::optional<BufferLink> link = ParseName(name);
  if (link) link = FindLink(request, link->id);
  return link && NameOf(*link) == name ? link : std::nullopt;
}

std::optional<BufferLink> LinkAt(fuse_req_t request, fuse_ino_t node) {
  const Hf3fsLinks::Key* key = Channel::MountOf(request).hf3fs_links.Find(node);
  if (key == nullptr || key->first != UserOf(request)) return std::nullopt;
  return FindLink(request, key->second);
}

struct stat DirectoryAttributes(fuse_ino_t node) {
  struct stat attributes{};
  attributes.st_ino = node;
  attributes.st_mode = S_IFDIR | (node == kTopNode ? 0555 : 0777);
  attributes.st_nlink = node == kTopNode ? 3 : 2;
  return attributes;
}

struct stat LinkAttributes(fuse_req_t request, fuse_ino_t node, const BufferLink& link) {
  struct stat attributes{};
  attributes.st_ino = node;
  attributes.st_mode = S_IFLNK | ACCESSPERMS;
  attributes.st_nlink = 1;
  attributes.st_uid = UserOf(request);
  attributes.st_gid = fuse_req_ctx(request)->gid;
  attributes.st_size = std::ssize(link.target);
  return attributes;
}

// Nothing here has a timeout, since each user sees other links.
int ReplyWithLink(fuse_req_t request, const BufferLink* link) {
  Hf3fsLinks& links = Channel::MountOf(request).hf3fs_links;
  const fuse_ino_t node = links.Tell({UserOf(request), link->id});
  const fuse_entry_param entry = {.ino = node, .attr = LinkAttributes(request, node, *link)};
  const int result = fuse_reply_entry(request, &entry);
  if (result != 0) links.Forget(node, 1);
  return result;
}

void LookupVirtual(fuse_req_t request, fuse_ino_t directory, const char* name) {
  if (directory == FUSE_ROOT_ID || (directory == kTopNode && name == kLinksName)) {
    const fuse_ino_t node = directory == FUSE_ROOT_ID ? kTopNode : kLinksNode;
    const fuse_entry_param entry = {.ino = node, .attr = DirectoryAttributes(node)};
    fuse_reply_entry(request, &entry);
  } else if (const auto link = directory == kLinksNode ? LinkNamed(request, name) : std::nullopt) {
    ReplyWithLink(request, &*link);
  } else {
    fuse_reply_err(request, ENOENT);
  }
}

void GetVirtualAttributes(fuse_req_t request, fuse_ino_t node, fuse_file_info* /*info*/) {
  struct stat attributes = DirectoryAttributes(node);
  if (node > kLinksNode) {
    const std::optional<BufferLink> link = LinkAt(request, node);
    if (!link) {
      fuse_reply_err(request, ENOENT);
      return;
    }
    attributes = LinkAttributes(request, node, *link);
  }
  fuse_reply_attr(request, &attributes, 0);
}

// A link's cookie comes from its id, so a listing goes on from the right place after an unlink.
off_t CookieOf(const BufferLink& link) {
  return static_cast<off_t>(std::hash<std::string>()(NameOf(link)) >> 2) + 4;
}

void ListVirtual(fuse_req_t request, fuse_ino_t node, size_t capacity, off_t after, bool plus) {
  struct Entry {
    off_t cookie;
    std::string name;
    mode_t type;
  };
  std::vector<Entry> entries = {{1, ".", S_IFDIR}, {2, "..", S_IFDIR}};
  ControlHandler* handler = Channel::MountOf(request).control;
  if (node == kTopNode) {
    entries.push_back({3, std::string(kLinksName), S_IFDIR});
  } else if (handler != nullptr) {
    for (const BufferLink& link : handler->ListBufferLinks(UserOf(request))) {
      entries.push_back({CookieOf(link), NameOf(link), S_IFLNK});
    }
  }
  std::erase_if(entries, [after](const Entry& entry) { return entry.cookie <= after; });
  std::ranges::sort(entries, {}, &Entry::cookie);

  std::string bytes(capacity, '\0');
  size_t used = 0;
  for (const auto& [cookie, name, type] : entries) {
    fuse_entry_param entry{};  // With no node id, the kernel takes no reference.
    entry.attr.st_ino = kTopNode | cookie;
    entry.attr.st_mode = type;
    char* end = bytes.data() + used;
    const size_t room = capacity - used;
    const size_t size =
        plus ? fuse_add_direntry_plus(request, end, room, name.c_str(), &entry, cookie)
             : fuse_add_direntry(request, end, room, name.c_str(), &entry.attr, cookie);
    if (size > room) break;
    used += size;
  }
  fuse_reply_buf(request, bytes.data(), used);
}

Outcome MakeLink(Call& call, std::optional<BufferLink> link, std::string target) {
  if (!link) co_return ErrnoError(EINVAL);
  if (call.mount.control == nullptr) co_return ErrnoError(EPERM);
  link->target = std::move(target);
  const Caller caller = {.pid = call.caller.pid, .uid = call.caller.uid};
  CO_RETURN_IF_ERROR(co_await call.mount.control->LinkBuffer(caller, *link));
  call.Reply(ReplyWithLink, &*link);
  co_return absl::OkStatus();
}

void RemoveLink(fuse_req_t request, fuse_ino_t /*directory*/, const char* name) {
  const std::optional<BufferLink> link = LinkNamed(request, name);
  ControlHandler* handler = Channel::MountOf(request).control;
  fuse_reply_err(request,
                 link ? ErrnoOf(handler->UnlinkBuffer(UserOf(request), link->id)) : ENOENT);
}

// Has `serve`, which captures nothing, take the calls about virtual nodes.
template <auto Member, typename Serve>
void Divert(Table& table, Serve /*serve*/) {
  table.*Member = [](fuse_req_t request, fuse_ino_t node, auto... arguments) {
    if (IsVirtual(node)) {
      Serve()(request, node, arguments...);
    } else {
      (RealCalls().*Member)(request, node, arguments...);
    }
  };
}

template <int Error, auto... Members>
void AnswerWith(Table& table) {
  (Divert<Members>(table, [](fuse_req_t request, auto...) { fuse_reply_err(request, Error); }),
   ...);
}

void AddVirtualNameCalls(Table& table) {
  table.lookup = [](fuse_req_t request, fuse_ino_t directory, const char* name) {
    (IsVirtual(directory, name) ? LookupVirtual : RealCalls().lookup)(request, directory, name);
  };
  table.symlink = [](fuse_req_t request, const char* target, fuse_ino_t directory,
                     const char* name) {
    MountState& mount = Channel::MountOf(request);
    if (directory == kLinksNode) {
      const auto call = mount.calls.Begin(mount, request, InodeId{directory}, Patience::kChange);
      mount.calls.Run(call, MakeLink(*call, ParseName(name), target));
    } else if (IsVirtual(directory)) {
      fuse_reply_err(request, EPERM);
    } else {
      RealCalls().symlink(request, target, directory, name);
    }
  };
  table.link = [](fuse_req_t request, fuse_ino_t node, fuse_ino_t directory, const char* name) {
    if (IsVirtual(node) || IsVirtual(directory)) {
      fuse_reply_err(request, EPERM);
    } else {
      RealCalls().link(request, node, directory, name);
    }
  };
  table.rmdir = [](fuse_req_t request, fuse_ino_t directory, const char* name) {
    if (IsVirtual(directory, name)) {
      fuse_reply_err(request, EPERM);
    } else {
      RealCalls().rmdir(request, directory, name);
    }
  };
  table.rename = [](fuse_req_t request, fuse_ino_t from, const char* name, fuse_ino_t to,
                    const char* to_name, unsigned flags) {
    if (IsVirtual(from, name) || IsVirtual(to, to_name)) {
      fuse_reply_err(request, EPERM);
    } else {
      RealCalls().rename(request, from, name, to, to_name, flags);
    }
  };
}

}  // namespace

fuse_ino_t Hf3fsLinks::Tell(const Key& key) {
  fuse_ino_t& node = nodes_[key];
  if (node == 0) node = kLinksNode + ++made_;
  Known& known = known_[node];
  known = {.key = key, .lookups = known.lookups + 1};
  return node;
}

void Hf3fsLinks::Forget(fuse_ino_t node, uint64_t lookups) {
  const auto found = known_.find(node);
  if (found == known_.end() || (found->second.lookups -= lookups) > 0) return;
  nodes_.erase(found->second.key);
  known_.erase(found);
}

const Hf3fsLinks::Key* Hf3fsLinks::Find(fuse_ino_t node) const {
  const auto found = known_.find(node);
  return found == known_.end() ? nullptr : &found->second.key;
}

fuse_lowlevel_ops OperationsWithHf3fsDirectory() {
  Table table = RealCalls();
  AddVirtualNameCalls(table);
  Divert<&Table::forget>(table, [](fuse_req_t request, fuse_ino_t node, uint64_t lookups) {
    Channel::MountOf(request).hf3fs_links.Forget(node, lookups);
    fuse_reply_none(request);
  });
  Divert<&Table::getattr>(table, [](auto... arguments) { GetVirtualAttributes(arguments...); });
  Divert<&Table::unlink>(table, [](auto... arguments) { RemoveLink(arguments...); });
  Divert<&Table::readlink>(table, [](fuse_req_t request, fuse_ino_t node) {
    const std::optional<BufferLink> link = LinkAt(request, node);
    link ? fuse_reply_readlink(request, link->target.c_str()) : fuse_reply_err(request, ENOENT);
  });
  Divert<&Table::opendir>(table, [](fuse_req_t request, fuse_ino_t, fuse_file_info* info) {
    fuse_reply_open(request, info);
  });
  Divert<&Table::readdir>(table, [](fuse_req_t request, fuse_ino_t node, size_t size, off_t after,
                                    auto) { ListVirtual(request, node, size, after, false); });
  Divert<&Table::readdirplus>(
      table, [](fuse_req_t request, fuse_ino_t node, size_t size, off_t after, auto) {
        ListVirtual(request, node, size, after, true);
      });
  Divert<&Table::listxattr>(table, [](fuse_req_t request, fuse_ino_t, size_t capacity) {
    capacity == 0 ? fuse_reply_xattr(request, 0) : fuse_reply_buf(request, nullptr, 0);
  });
  AnswerWith<0, &Table::releasedir>(table);
  AnswerWith<ENOTTY, &Table::ioctl>(table);
  AnswerWith<ENODATA, &Table::getxattr>(table);
  AnswerWith<EPERM, &Table::create, &Table::mknod, &Table::mkdir, &Table::setattr, &Table::setxattr,
             &Table::removexattr>(table);
  return table;
}

}  // namespace redfs::fuse

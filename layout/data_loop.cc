#include "layout/data_loop.h"

#include "layout/open_file.h"

namespace redfs {
namespace {

// Makes the call only once it is awaited, so that RunOn() makes it on the right thread.
template <typename Result, typename... Parameters, typename... Arguments>
Task<Result> Deferred(MetaClient& meta, Task<Result> (MetaClient::*method)(Parameters...),
                      Arguments... arguments) {
  co_return co_await (meta.*method)(std::move(arguments)...);
}

Task<> Release(MetaClient& meta, InodeId inode) {
  meta.ReleaseDelegation(inode);
  co_return;
}

Task<> Report(MetaClient& meta, DamageReport report) {
  meta.ReportDamage(report);
  co_return;
}

}  // namespace

DataLoop::DataLoop(std::unique_ptr<LoopThread> thread, MetaClient& meta, BufferPool& pool,
                   const FileSystemOptions& options, size_t max_extents)
    : meta_(meta),
      pool_(pool),
      io_timeout_(options.io_timeout),
      max_extents_(max_extents),
      store_(options.transport,
             [this] { return RunOn(home_, Deferred(meta_, &MetaClient::FetchClusterMap)); }),
      thread_(std::move(thread)) {}

Task<> DataLoop::Start() {
  pressure_token_ = pool_.OnPressure([this] {
    for (OpenFile* file : files_) file->Reclaim();
  });
  co_return;
}

Task<> DataLoop::Stop() {
  pressure_token_.reset();
  co_await store_.Stop();
}

Task<absl::StatusOr<LayoutRange>> DataLoop::FetchLayout(InodeId inode, uint64_t offset,
                                                        bool fresh) {
  return RunOn(home_, Deferred(meta_, &MetaClient::FetchLayout, inode, offset, fresh));
}

Task<absl::StatusOr<Delegation>> DataLoop::AcquireDelegation(InodeId inode) {
  return RunOn(home_, Deferred(meta_, &MetaClient::AcquireDelegation, inode));
}

Task<> DataLoop::ReleaseDelegation(InodeId inode) { return RunOn(home_, Release(meta_, inode)); }

Task<absl::StatusOr<FileState>> DataLoop::Commit(InodeId inode, Epoch epoch, FileDelta delta) {
  return RunOn(home_, Deferred(meta_, &MetaClient::Commit, inode, epoch, std::move(delta)));
}

Task<> DataLoop::ReportDamage(DamageReport report) { return RunOn(home_, Report(meta_, report)); }

void DataLoop::TrimLayouts() {
  if (cached_extents_ <= max_extents_) return;
  for (OpenFile* file : files_) file->ForgetLayout();
}

}  // namespace redfs

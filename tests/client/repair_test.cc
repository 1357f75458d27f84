// What the metadata server makes of a reader's report.
#include "tests/client/cluster.h"

namespace redfs::testing {
namespace {

TEST_CASE("a report that the shard's node does not confirm changes nothing") {
  Cluster cluster;
  const File file = cluster.Create("file");
  Write(file, 0, RandomBytes(kMiB, 1));
  Must(Await(file->Flush()));
  const Group group = cluster.Layout(file).groups.at(0);
  const Growth refuted("meta_refuted_damage_reports_total");
  const Growth damaged("meta_damaged_shards_total");

  const auto report = [&](const ShardLocation& shard, uint64_t offset, uint64_t length) {
    cluster.fs().names().ReportDamage({file->inode(), group.id, shard, offset, length});
  };
  report({group.devices[0], {1, 2}}, 0, kPageBytes);  // Not one of the group's.
  report(group.Column(1), kGiB, kPageBytes);          // Past its end.
  report(group.Column(2), 0, UINT64_MAX);
  report(group.Column(3), 100, 1);
  AwaitCondition([&] { return refuted() == 2; });
  CHECK(damaged() == 0);
  CHECK(cluster.Layout(file).groups.at(0) == group);
}

}  // namespace
}  // namespace redfs::testing

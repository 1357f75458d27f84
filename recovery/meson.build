recovery_deps = [ec_dep, meta_server_dep, store_client_dep]

recovery_lib = static_library(
  'recovery',
  'findings.cc',
  'fsck.cc',
  'group_check.cc',
  'layout_check.cc',
  'meta_link.cc',
  'moved_shards.cc',
  'name_check.cc',
  'restore.cc',
  'roll_call.cc',
  'scratch_file.cc',
  'shard_census.cc',
  dependencies: recovery_deps,
)
recovery_dep = declare_dependency(link_with: recovery_lib, dependencies: recovery_deps)

store_server_lib = static_library(
  'store_server',
  'allocator.cc',
  'appender.cc',
  'attach.cc',
  'committer.cc',
  'deferred_pages.cc',
  'file_device.cc',
  'format.cc',
  'heartbeat.cc',
  'rocks_index.cc',
  'shard_cache.cc',
  'shard_store.cc',
  'space.cc',
  'store_server.cc',
  'upkeep_check.cc',
  'upkeep_worker.cc',
  dependencies: [base_dep, ec_dep, proto_dep, rpc_dep, store_client_dep, rocks_dep, uring_dep],
)
store_server_dep = declare_dependency(
  link_with: store_server_lib,
  dependencies: [base_dep, proto_dep, rpc_dep],
)

meta_client_lib = static_library(
  'meta_client',
  'cluster_status.cc',
  'held_delegations.cc',
  'held_locks.cc',
  'inode_cache.cc',
  'kernel_recalls.cc',
  'lease.cc',
  'meta_client.cc',
  'sibling_prefetch.cc',
  'standby_calls.cc',
  dependencies: [proto_dep, rpc_dep],
)
meta_client_dep = declare_dependency(
  link_with: meta_client_lib,
  dependencies: [proto_dep, rpc_dep],
)

store_client_lib = static_library(
  'store_client',
  'bad_reads.cc',
  'node_directory.cc',
  'placement.cc',
  'shard_list.cc',
  'store_client.cc',
  'stragglers.cc',
  dependencies: [proto_dep, rpc_dep],
)
store_client_dep = declare_dependency(
  link_with: store_client_lib,
  dependencies: [proto_dep, rpc_dep],
)

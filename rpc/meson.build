rdma_deps = [dependency('libibverbs'), dependency('librdmacm')]
rpc_lib = static_library(
  'rpc',
  'address.cc',
  'cluster_key.cc',
  'connection_core.cc',
  'frame.cc',
  'on_demand_connection.cc',
  'rdma_connection.cc',
  'rdma_handshake.cc',
  'rdma_memory.cc',
  'rdma_nic.cc',
  'rdma_path.cc',
  'rdma_queue_pair.cc',
  'rdma_stream.cc',
  'secure_socket.cc',
  'tcp_connection.cc',
  'transport.cc',
  dependencies: [base_dep, openssl_dep, rdma_deps],
)
rpc_dep = declare_dependency(link_with: rpc_lib, dependencies: base_dep)

rpc_lib = static_library(
  'rpc',
  'address.cc',
  'cluster_key.cc',
  'connection_core.cc',
  'frame.cc',
  'secure_socket.cc',
  'tcp_connection.cc',
  'transport.cc',
  dependencies: [base_dep, openssl_dep],
)
rpc_dep = declare_dependency(link_with: rpc_lib, dependencies: base_dep)

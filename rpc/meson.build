rpc_lib = static_library(
  'rpc',
  'address.cc',
  'cluster_key.cc',
  'secure_socket.cc',
  'tcp_connection.cc',
  'tcp_transport.cc',
  dependencies: [base_dep, openssl_dep],
)
rpc_dep = declare_dependency(link_with: rpc_lib, dependencies: base_dep)

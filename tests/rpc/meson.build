test(
  'rpc',
  executable(
    'rpc_test',
    'rdma_rules_test.cc',
    'rdma_test.cc',
    'rig.cc',
    'tcp_test.cc',
    'transport_test.cc',
    dependencies: [test_support_dep, rpc_dep, rdma_deps, openssl_dep],
    override_options: test_options,
  ),
  timeout: 600,
)

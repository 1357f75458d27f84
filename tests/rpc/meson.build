test(
  'rpc',
  executable(
    'rpc_test',
    'transport_test.cc',
    dependencies: [test_support_dep, rpc_dep],
    override_options: test_options,
  ),
  timeout: 600,
)

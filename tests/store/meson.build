store_test = executable(
  'store_test',
  'allocator_test.cc',
  'format_test.cc',
  'model_test.cc',
  'server_test.cc',
  'shard_store_test.cc',
  'simulation.cc',
  'workload.cc',
  dependencies: [test_support_dep, store_server_dep, store_client_dep],
  override_options: test_options,
)
test('store', store_test, timeout: 600)

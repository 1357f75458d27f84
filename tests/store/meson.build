store_test = executable(
  'store_test',
  'allocator_test.cc',
  'format_test.cc',
  'journal_test.cc',
  'model_test.cc',
  'plan_test.cc',
  'server_test.cc',
  'shard_store_test.cc',
  'simulation.cc',
  'workload.cc',
  dependencies: [test_support_dep, store_server_dep, store_client_dep, rocks_dep],
  override_options: test_options,
)
test('store', store_test, timeout: 600)

# The loads of `scripts/benchmark --only engine`.
executable(
  'store_load',
  'load/appends.cc',
  'load/churn.cc',
  'load/main.cc',
  'load/node.cc',
  dependencies: [allocator_dep, store_server_dep],
)

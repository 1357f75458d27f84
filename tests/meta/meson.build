meta_test = executable(
  'meta_test',
  'caching_test.cc',
  'file_test.cc',
  'format_test.cc',
  'lease_test.cc',
  'limits_test.cc',
  'lock_test.cc',
  'namespace_test.cc',
  'rig.cc',
  dependencies: [test_support_dep, meta_server_dep, meta_client_dep],
  override_options: test_options,
)
test('meta', meta_test, timeout: 600)

# The load of `scripts/benchmark --only creates`.
executable('create_load', 'create_load.cc', dependencies: cli_dep)

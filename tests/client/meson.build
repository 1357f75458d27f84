test(
  'client',
  executable(
    'client_test',
    'cluster.cc',
    'ec_test.cc',
    'fault_test.cc',
    'file_test.cc',
    'move_test.cc',
    'readahead_test.cc',
    'repair_test.cc',
    dependencies: [test_support_dep, layout_dep, meta_server_dep, store_server_dep],
    override_options: test_options,
  ),
  timeout: 900,
)

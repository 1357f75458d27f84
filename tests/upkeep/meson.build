test(
  'upkeep',
  executable(
    'upkeep_test',
    'plan_test.cc',
    dependencies: [test_support_dep, meta_server_dep],
    override_options: test_options,
  ),
)

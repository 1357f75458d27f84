test(
  'base',
  executable(
    'base_test',
    'base_test.cc',
    dependencies: [test_support_dep],
    override_options: test_options,
  ),
  timeout: 900,
)

test(
  'cli',
  executable(
    'cli_test',
    'cli_test.cc',
    dependencies: [test_support_dep, cli_dep],
    override_options: test_options,
  ),
  timeout: 600,
)

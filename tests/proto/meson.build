test(
  'proto',
  executable(
    'proto_test',
    'proto_test.cc',
    dependencies: [test_support_dep, proto_dep, rapidcheck_dep],
    override_options: test_options,
  ),
  timeout: 900,
)

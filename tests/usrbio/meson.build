test(
  'usrbio',
  executable(
    'usrbio_test',
    'ring_fuzzer.cc',
    'ring_reader_test.cc',
    dependencies: [test_support_dep, usrbio_dep],
    override_options: test_options,
  ),
  timeout: 600,
)

# These two need a mount, so tests/mount/test_usrbio_library.py runs them.
executable(
  'on_mount_test',
  'daemon_test.cc',
  'hf3fs_test.cc',
  'library_test.cc',
  dependencies: [test_support_dep, usrbio_job_dep, libredfs_dep, libhf3fs_dep],
  override_options: test_options,
)
executable('read_file', '../../examples/read_file.c', dependencies: libredfs_dep)

# pip builds the Python module. This shows its sources to the compiler's warnings and the linter.
static_library(
  'python_module',
  '../../usrbio/python/batch_ring.cc',
  '../../usrbio/python/module.cc',
  dependencies: [usrbio_job_dep, dependency('python3', include_type: 'system')],
  gnu_symbol_visibility: 'hidden',
  override_options: test_options + ['b_sanitize=none'],
)

meta_rig_deps = [test_support_dep, meta_server_dep, meta_client_dep]
meta_rig_dep = declare_dependency(
  link_with: static_library(
    'meta_rig',
    'databases.cc',
    'rig.cc',
    dependencies: [meta_rig_deps, dependency('libpq')],
    override_options: test_options,
  ),
  dependencies: meta_rig_deps,
)

meta_test = executable(
  'meta_test',
  'caching_test.cc',
  'file_test.cc',
  'format_test.cc',
  'lease_test.cc',
  'limits_test.cc',
  'lock_test.cc',
  'move_test.cc',
  'namespace_test.cc',
  dependencies: meta_rig_dep,
  override_options: test_options,
)
postgres_test = executable(
  'postgres_test',
  'postgres_test.cc',
  dependencies: meta_rig_dep,
  override_options: test_options,
)
with_postgres = find_program('../mount/postgres.py')
test('meta', meta_test, timeout: 600)
test('meta on postgres', with_postgres, args: [meta_test, '~[rocksdb]'], timeout: 600)
test('postgres', with_postgres, args: postgres_test, timeout: 600)

# The load of `scripts/benchmark --only creates`.
executable('create_load', 'create_load.cc', dependencies: cli_dep)

# The programs of `scripts/benchmark --only metadata`.
executable(
  'bulk_fill',
  'bulk_fill.cc',
  'made_up_files.cc',
  dependencies: [cli_dep, rocksdb_dep, dependency('libpq')],
)
executable('service_load', 'service_load.cc', dependencies: cli_dep)

test(
  'recovery',
  executable(
    'recovery_test',
    '../client/cluster.cc',
    'backup_test.cc',
    'fsck_test.cc',
    'guard_test.cc',
    'sorted_list_test.cc',
    dependencies: [meta_rig_dep, layout_dep, recovery_dep, store_server_dep],
    override_options: test_options,
  ),
  timeout: 900,
)

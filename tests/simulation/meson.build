test(
  'simulation',
  executable(
    'simulation_test',
    '../store/simulation.cc',
    'checked_writer.cc',
    'cluster.cc',
    'metadata_disk.cc',
    'network.cc',
    'power_cut_test.cc',
    'slow_node_test.cc',
    'stages.cc',
    'world.cc',
    dependencies: [test_support_dep, layout_dep, meta_server_dep, store_server_dep],
    override_options: test_options,
  ),
  timeout: 1800,
)

cli_deps = [
  get_variable('fuse_dep', disabler()),
  get_variable('layout_dep', disabler()),
  get_variable('meta_client_dep', disabler()),
  get_variable('meta_server_dep', disabler()),
  rpc_dep,
  get_variable('store_server_dep', disabler()),
  usrbio_dep,
  usrbio_job_dep,
  dependency('tomlplusplus'),
]

cli_lib = static_library(
  'cli',
  'ask_cluster.cc',
  'bench.cc',
  'bench_load.cc',
  'config.cc',
  'config_table.cc',
  'down.cc',
  'files.cc',
  'inspect.cc',
  'local_cluster.cc',
  'mount.cc',
  'mount_settings.cc',
  'process.cc',
  'run_directory.cc',
  'serve.cc',
  'status.cc',
  'up.cc',
  'values.cc',
  dependencies: cli_deps,
)
cli_dep = declare_dependency(link_with: cli_lib, dependencies: cli_deps)

cli_deps = [
  fuse_dep,
  layout_dep,
  meta_client_dep,
  meta_server_dep,
  rpc_dep,
  store_server_dep,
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

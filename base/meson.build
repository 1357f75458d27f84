base_public_deps = [absl_dep, fmt_dep, threads_dep, uring_dep]
base_lib = static_library(
  'base',
  'buffer.cc',
  'checksum.cc',
  'directories.cc',
  'fd_watch.cc',
  'log.cc',
  'loop.cc',
  'memory_region.cc',
  'metrics.cc',
  'random.cc',
  'signals.cc',
  'status.cc',
  'sync.cc',
  'threads.cc',
  include_directories: root_include,
  dependencies: [base_public_deps, isal_dep, spdlog_dep],
)
base_dep = declare_dependency(
  link_with: base_lib,
  include_directories: root_include,
  dependencies: base_public_deps,
)

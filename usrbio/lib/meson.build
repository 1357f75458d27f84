# What jobs link. Each shared library holds its own copy of the core, so it can be installed alone.
usrbio_job_lib = static_library(
  'usrbio_job',
  'connection.cc',
  'ring.cc',
  include_directories: root_include,
  dependencies: threads_dep,
  pic: true,
)
usrbio_job_dep = declare_dependency(link_with: usrbio_job_lib, include_directories: root_include)

public_include = include_directories('include')
install_headers('include/redfs.h', 'include/hf3fs_usrbio.h')

libredfs = shared_library(
  'redfs',
  'redfs.cc',
  include_directories: public_include,
  dependencies: usrbio_job_dep,
  link_args: '-Wl,--version-script=' + meson.current_source_dir() / 'redfs.map',
  link_depends: 'redfs.map',
  version: '1.0.0',
  install: true,
)
libredfs_dep = declare_dependency(link_with: libredfs, include_directories: public_include)

libhf3fs = shared_library(
  'hf3fs_api_shared',
  'hf3fs.cc',
  dependencies: usrbio_job_dep,
  link_args: '-Wl,--version-script=' + meson.current_source_dir() / 'hf3fs.map',
  link_depends: 'hf3fs.map',
  install: true,
)
libhf3fs_dep = declare_dependency(link_with: libhf3fs, include_directories: public_include)

import('pkgconfig').generate(
  libredfs,
  description: 'Zero-copy reads and writes on a RedFS mount',
)

project(
  'redfs', 'cpp', 'c',
  version: '0.1.0',
  license: 'MIT',
  meson_version: '>=1.0',
  default_options: ['cpp_std=c++20', 'optimization=2', 'debug=false', 'warning_level=2'],
)

add_project_arguments(
  '-DREDFS_VERSION="@0@"'.format(meson.project_version()),
  # Designated initialisers leave defaulted members out on purpose.
  '-Wno-missing-field-initializers',
  language: 'cpp',
)

cpp = meson.get_compiler('cpp')
root_include = include_directories('.')

absl_dep = [
  dependency('absl_status'),
  dependency('absl_statusor'),
  dependency('absl_strings'),
  dependency('absl_cord'),
  dependency('absl_flat_hash_map'),
  dependency('absl_flat_hash_set'),
  dependency('absl_btree'),
  dependency('absl_time'),
]
fmt_dep = dependency('fmt')
isal_dep = dependency('libisal')
numa_dep = dependency('numa')
nvme_dep = cpp.find_library('nvme')  # Its pkg-config file asks for json-c, which it does not need.
openssl_dep = dependency('openssl')
protobuf_dep = dependency('protobuf-lite')
spdlog_dep = dependency('spdlog')
threads_dep = dependency('threads')
uring_dep = dependency('liburing')
# RocksDB's pkg-config file would force -std=c++17 on its users.
rocksdb_dep = dependency('rocksdb').partial_dependency(link_args: true, links: true)

# From the bottom up: a folder may use only the folders above it in this list.
subdir('base')
subdir('proto')
subdir('rpc')
subdir('server/rocks')
subdir('store_client')
subdir('readahead')
subdir('ec')
subdir('meta_client')
subdir('server/meta')
subdir('server/store')
subdir('layout')
subdir('fuse')
subdir('usrbio')
subdir('recovery')
subdir('cli')

# Declared here so that they appear at the top of the build folder.
# Small requests spend a tenth of their time in glibc's allocator. Sanitizers bring their own.
allocator_dep = get_option('b_sanitize') == 'none' ? cpp.find_library('mimalloc') : []
redfs = executable(
  'redfs',
  'cli/main.cc',
  dependencies: [allocator_dep, cli_dep],
  install: true,
)
custom_target(
  output: 'mount.redfuse',
  command: ['ln', '-sf', redfs.name(), '@OUTPUT@'],
  depends: redfs,
  build_by_default: true,
)

subdir('packaging')

if get_option('tests')
  subdir('tests')
endif

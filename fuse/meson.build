libfuse_dep = dependency('fuse3', version: '>=3.14')
fuse_deps = [layout_dep, proto_dep]

fuse_lib = static_library(
  'fuse_front_end',
  'activity.cc',
  'attribute_calls.cc',
  'cache_policy.cc',
  'call.cc',
  'channel.cc',
  'coherence.cc',
  'control_calls.cc',
  'directory_calls.cc',
  'dispatch.cc',
  'file_calls.cc',
  'hf3fs_directory.cc',
  'inbox.cc',
  'inode_table.cc',
  'inspect.cc',
  'lock_calls.cc',
  'mount.cc',
  'name_calls.cc',
  'policy_check.cc',
  'resizes.cc',
  cpp_args: '-DFUSE_USE_VERSION=314',
  dependencies: [fuse_deps, libfuse_dep],
)
fuse_dep = declare_dependency(link_with: fuse_lib, dependencies: fuse_deps)

usrbio_lib = static_library(
  'usrbio',
  'registered_file.cc',
  'ring.cc',
  'ring_reader.cc',
  'service.cc',
  'shared_memory.cc',
  dependencies: base_dep,
)
usrbio_dep = declare_dependency(link_with: usrbio_lib, dependencies: base_dep)

subdir('lib')

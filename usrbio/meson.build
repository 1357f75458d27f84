usrbio_lib = static_library(
  'usrbio',
  'registered_file.cc',
  'ring.cc',
  'ring_reader.cc',
  'service.cc',
  'shared_memory.cc',
  dependencies: layout_dep,
)
usrbio_dep = declare_dependency(link_with: usrbio_lib, dependencies: layout_dep)

subdir('lib')

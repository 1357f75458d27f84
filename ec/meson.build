ec_lib = static_library(
  'ec',
  'code.cc',
  'group_reader.cc',
  'group_writer.cc',
  'stream_writer.cc',
  dependencies: [store_client_dep, isal_dep],
)
ec_dep = declare_dependency(link_with: ec_lib, dependencies: store_client_dep)

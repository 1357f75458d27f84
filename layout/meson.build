layout_deps = [ec_dep, meta_client_dep, readahead_dep]
layout_lib = static_library(
  'layout',
  'committed_layout.cc',
  'data_loop.cc',
  'file_system.cc',
  'file_writer.cc',
  'mapper.cc',
  'open_file.cc',
  'open_file_read.cc',
  'open_file_write.cc',
  dependencies: layout_deps,
)
layout_dep = declare_dependency(link_with: layout_lib, dependencies: layout_deps)

readahead_lib = static_library('readahead', 'readahead.cc', 'streams.cc', dependencies: base_dep)
readahead_dep = declare_dependency(link_with: readahead_lib, dependencies: base_dep)

rocks_lib = static_library('rocks', 'database.cc', dependencies: [base_dep, rocksdb_dep])
rocks_dep = declare_dependency(link_with: rocks_lib, dependencies: [base_dep, rocksdb_dep])

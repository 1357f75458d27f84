protoc = find_program('protoc')

proto_generated = []
proto_headers = []
foreach name : ['store', 'records', 'meta', 'upkeep', 'shard_list', 'reclaim', 'recovery']
  generated = custom_target(
    name + '_proto',
    input: name + '.proto',
    output: [name + '.pb.cc', name + '.pb.h'],
    depfile: name + '.pb.d',
    command: [
      protoc, '--proto_path=@SOURCE_ROOT@', '--cpp_out=.', '--dependency_out=@DEPFILE@', '@INPUT@',
    ],
  )
  proto_generated += generated
  proto_headers += generated[1]
endforeach

proto_lib = static_library(
  'proto',
  'extent_map.cc',
  'file_lock.cc',
  'group.cc',
  'ids.cc',
  'meta_wire.cc',
  'names.cc',
  'page_checksum.cc',
  'policy.cc',
  'space.cc',
  proto_generated,
  dependencies: [base_dep, protobuf_dep],
)
proto_dep = declare_dependency(
  link_with: proto_lib,
  sources: proto_headers,
  dependencies: [base_dep, protobuf_dep],
)

fuzz_deps = [meta_server_dep, store_server_dep, rpc_dep]
fuzz_lib = static_library(
  'fuzz',
  'fmt_for_clang.cc',
  'harness.cc',
  'input.cc',
  dependencies: fuzz_deps,
  override_options: test_options,
)

# libFuzzer is clang's, and scripts/fuzz builds with that. Any other compiler only checks them.
foreach name : ['frame_fuzzer', 'meta_fuzzer', 'store_fuzzer']
  build_target(
    name,
    name + '.cc',
    target_type: cpp.get_id() == 'clang' ? 'executable' : 'static_library',
    dependencies: fuzz_deps,
    link_with: fuzz_lib,
    link_args: '-fsanitize=fuzzer',
    override_options: test_options,
  )
endforeach

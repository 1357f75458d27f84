test_support_lib = static_library(
  'test_support',
  'main.cc',
  'support.cc',
  dependencies: base_dep,
  # Catch2's main takes long to optimise and gains nothing.
  override_options: ['optimization=0'],
)
test_support_dep = declare_dependency(link_with: test_support_lib, dependencies: base_dep)

# Test code itself is not optimised either; the libraries under test are.
test_options = ['optimization=0']

// clang and g++ mangle the name of this function differently, so clang cannot find it in Debian's
// libfmt.
#define FMT_HEADER_ONLY
#include <fmt/format.h>

template void fmt::detail::vformat_to(buffer<char>&, string_view,
                                      basic_format_args<FMT_BUFFER_CONTEXT(char)>, locale_ref);

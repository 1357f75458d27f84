// Manual pages and shell completion, made from a program's description.
#pragma once

#include <string>

#include "cli/command_line.h"

namespace redfs {

// In roff, for section 8.
std::string ManualPage(const CommandLine& program);

std::string BashCompletion(const CommandLine& program);

}  // namespace redfs

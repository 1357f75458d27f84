// The subcommands that describe their own arguments, each in the file that runs it.
#pragma once

#include "cli/command_line.h"

namespace redfs {

void AddBackup(CommandLine& program);
void AddConfirm(CommandLine& program);
void AddFsck(CommandLine& program);
void AddRestore(CommandLine& program);
void AddSetup(CommandLine& program);
void AddTop(CommandLine& program);
void AddUpkeep(CommandLine& program);

}  // namespace redfs

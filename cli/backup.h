// How backups are shown.
#pragma once

#include <string>

#include "proto/recovery.pb.h"

namespace redfs {

// "2027-01-31 23:59:59 UTC"
std::string FormatTime(const wire::Time& time);

// "1801439999000 of 2027-01-31 23:59:59 UTC, 12 MiB"
std::string Describe(const wire::BackupRecord& backup);

}  // namespace redfs

// How backups and the guard's hold are shown.
#pragma once

#include <string>
#include <vector>

#include "proto/recovery.pb.h"

namespace redfs {

// "2027-01-31 23:59:59 UTC"
std::string FormatTime(const wire::Time& time);

// "1801439999000 of 2027-01-31 23:59:59 UTC, 12 MiB"
std::string Describe(const wire::BackupRecord& backup);

// A phrase about the latest backup and the schedule.
std::string DescribeBackups(const wire::RecoveryStatus& status);

// Sentences for an operator. Empty if all is well.
std::vector<std::string> ProblemsOf(const wire::RecoveryStatus& status);

}  // namespace redfs

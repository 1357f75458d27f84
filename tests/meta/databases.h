// Databases for tests, on the server that tests/mount/postgres.py has started.
#pragma once

#include <string>

namespace redfs::testing {

bool HasPostgres();

// The connection string of a new, empty database. It is a schema, which is much quicker to make.
std::string NewDatabase();

// Runs statements, and returns the first value of the last one's first row, if any.
std::string Sql(const std::string& database, const std::string& statements);

// A new database with the same tables.
std::string CopyDatabase(const std::string& database);

// Makes the tables of `to` the same as those of `from`, in one transaction.
void OverwriteDatabase(const std::string& to, const std::string& from);

}  // namespace redfs::testing

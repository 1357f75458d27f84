#include "tests/meta/databases.h"

#include <libpq-fe.h>

#include <cstdlib>
#include <memory>

#include "base/random.h"
#include "tests/support/support.h"

namespace redfs::testing {
namespace {

const char* ServerUrl() { return std::getenv("REDFS_TEST_POSTGRES"); }

std::string SchemaOf(const std::string& database) { return Sql(database, "SELECT current_schema"); }

}  // namespace

bool HasPostgres() { return ServerUrl() != nullptr; }

std::string NewDatabase() {
  if (!HasPostgres()) FAIL("run this program under tests/mount/postgres.py");
  const std::string schema = fmt::format("s{:x}", RandomId());
  Sql(ServerUrl(), "SET synchronous_commit = off; CREATE SCHEMA " + schema);
  return fmt::format("{}?options=-csearch_path%3D{}", ServerUrl(), schema);
}

std::string Sql(const std::string& database, const std::string& statements) {
  const std::unique_ptr<PGconn, decltype(&PQfinish)> connection(PQconnectdb(database.c_str()),
                                                                PQfinish);
  const std::unique_ptr<PGresult, decltype(&PQclear)> result(
      PQexec(connection.get(), statements.c_str()), PQclear);
  const ExecStatusType outcome = PQresultStatus(result.get());
  if (outcome != PGRES_TUPLES_OK && outcome != PGRES_COMMAND_OK) {
    FAIL(statements << ": " << PQerrorMessage(connection.get()));
  }
  return PQntuples(result.get()) > 0 ? PQgetvalue(result.get(), 0, 0) : "";
}

std::string CopyDatabase(const std::string& database) {
  std::string copy = NewDatabase();
  Sql(copy, fmt::format("CREATE TABLE redfs_head (LIKE {0}.redfs_head INCLUDING ALL);"
                        "CREATE TABLE redfs_records (LIKE {0}.redfs_records INCLUDING ALL)",
                        SchemaOf(database)));
  OverwriteDatabase(copy, database);
  return copy;
}

void OverwriteDatabase(const std::string& to, const std::string& from) {
  Sql(to, fmt::format("LOCK redfs_head; DELETE FROM redfs_head; DELETE FROM redfs_records;"
                      "INSERT INTO redfs_head TABLE {0}.redfs_head;"
                      "INSERT INTO redfs_records TABLE {0}.redfs_records",
                      SchemaOf(from)));
}

}  // namespace redfs::testing

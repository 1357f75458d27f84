// Fills a new metadata store with made-up files, far faster than a server could: RocksDB takes
// finished tables, and PostgreSQL one COPY. Prints the records' number, their bytes, and the bytes
// that they take on disk.
#include <libpq-fe.h>
#include <rocksdb/db.h>
#include <rocksdb/sst_file_writer.h>
#include <rocksdb/utilities/options_util.h>

#include <cstdio>
#include <cstdlib>
#include <filesystem>

#include "absl/strings/numbers.h"
#include "base/loop.h"
#include "cli/config.h"
#include "server/meta/keys.h"
#include "server/meta/open_stores.h"
#include "server/meta/state_directory.h"
#include "tests/meta/made_up_files.h"

namespace redfs::testing {
namespace {

using Generator = std::function<void(const MadeUpFiles::Sink&)>;

void Require(bool condition, const std::string& reason) {
  if (condition) return;
  std::fprintf(stderr, "bulk_fill: %s\n", reason.c_str());
  std::exit(1);
}

template <typename Status>
void Require(const Status& status) {
  Require(status.ok(), status.ok() ? "" : status.ToString());
}

// Makes the store, which must be new, and leaves it empty.
Task<absl::Status> Prepare(const MetaOptions& options) {
  CO_ASSIGN_OR_RETURN(const auto term, co_await meta::OpenStoresAlone(options));
  const meta::KeyRange everything{"", "\xff"};
  const auto first = co_await meta::ScanOnce(term->stores().names(), everything, 1);
  co_await term->Stop();
  CO_RETURN_IF_ERROR(first.status());
  co_return first->empty() ? absl::OkStatus() : absl::AlreadyExistsError("the store is not new");
}

uint64_t FillRocks(const std::string& directory, const Generator& generate) {
  rocksdb::DBOptions shared;
  std::vector<rocksdb::ColumnFamilyDescriptor> families;
  Require(rocksdb::LoadLatestOptions(rocksdb::ConfigOptions(), directory, &shared, &families));
  const rocksdb::Options options(shared, families.front().options);

  std::vector<std::string> tables;
  std::optional<rocksdb::SstFileWriter> writer;
  generate([&](const std::string& key, const std::string& value) {
    if (!writer || writer->FileSize() >= options.target_file_size_base) {
      if (writer) Require(writer->Finish());
      tables.push_back(fmt::format("{}/new{}", directory, tables.size()));
      Require(writer.emplace(rocksdb::EnvOptions(), options, nullptr, false).Open(tables.back()));
    }
    Require(writer->Put(key, value));
  });
  Require(writer->Finish());

  uint64_t bytes = 0;
  for (const std::string& table : tables) bytes += std::filesystem::file_size(table);
  rocksdb::DB* opened = nullptr;
  Require(rocksdb::DB::Open(options, directory, &opened));
  const std::unique_ptr<rocksdb::DB> db(opened);
  rocksdb::IngestExternalFileOptions ingestion;
  ingestion.move_files = true;
  Require(db->IngestExternalFile(tables, ingestion));
  return bytes;
}

uint64_t FillPostgres(const std::string& database, const Generator& generate) {
  const std::unique_ptr<PGconn, decltype(&PQfinish)> owner(PQconnectdb(database.c_str()), PQfinish);
  PGconn* const connection = owner.get();
  const auto take = [&](PGresult* result, ExecStatusType wanted) {
    const std::unique_ptr<PGresult, decltype(&PQclear)> held(result, PQclear);
    Require(PQresultStatus(result) == wanted, PQerrorMessage(connection));
    return PQntuples(result) > 0 ? std::string(PQgetvalue(result, 0, 0)) : "";
  };
  take(PQexec(connection,
              "BEGIN; SET maintenance_work_mem = '256MB'; TRUNCATE redfs_records;"
              "ALTER TABLE redfs_records DROP CONSTRAINT redfs_records_pkey;"
              "COPY redfs_records FROM STDIN (FORMAT binary, FREEZE)"),
       PGRES_COPY_IN);

  std::string buffer("PGCOPY\n\xff\r\n\0\0\0\0\0\0\0\0\0", 19);
  const auto add_number = [&](uint32_t number, int size) {
    for (int i = size - 1; i >= 0; --i) buffer.push_back(static_cast<char>(number >> (8 * i)));
  };
  const auto send = [&] {
    Require(PQputCopyData(connection, buffer.data(), static_cast<int>(buffer.size())) == 1,
            PQerrorMessage(connection));
    buffer.clear();
  };
  generate([&](const std::string& key, const std::string& value) {
    add_number(2, 2);
    for (const std::string* field : {&key, &value}) {
      add_number(field->size(), 4);
      buffer += *field;
    }
    if (buffer.size() >= 256 * kKiB) send();
  });
  add_number(0xffff, 2);
  send();
  Require(PQputCopyEnd(connection, nullptr) == 1, PQerrorMessage(connection));
  take(PQgetResult(connection), PGRES_COMMAND_OK);
  return std::stoull(take(PQexec(connection,
                                 "ALTER TABLE redfs_records ADD PRIMARY KEY (key); COMMIT;"
                                 "ANALYZE redfs_records;"
                                 "SELECT pg_total_relation_size('redfs_records')"),
                          PGRES_TUPLES_OK));
}

void Fill(const std::string& config, const MadeUpFiles& tree) {
  const auto loaded = LoadMetaConfig(config);
  Require(loaded.status());
  const MetaOptions& options = loaded->options;
  Require(options.file_databases.empty(), "it fills one database only");
  const auto loop = Loop::Create();
  Require(loop.status());
  Require((*loop)->Run(Prepare(options)));

  uint64_t records = 0;
  uint64_t bytes = 0;
  const Generator generate = [&](const MadeUpFiles::Sink& sink) {
    tree.Generate([&](const std::string& key, const std::string& value) {
      ++records;
      bytes += key.size() + value.size();
      sink(key, value);
    });
    sink(meta::keys::Identity(), meta::NewIdentity(options.cluster).SerializeAsString());
  };
  const uint64_t stored =
      options.database.empty()
          ? FillRocks(meta::StateDirectory(options.state_directory).embedded_store(), generate)
          : FillPostgres(options.database, generate);
  fmt::print("{} {} {}\n", records, bytes, stored);
}

}  // namespace
}  // namespace redfs::testing

int main(int argc, char** argv) {
  redfs::testing::MadeUpFiles tree;
  tree.indexed = argc == 5 && std::string_view(argv[4]) == "indexed";
  if ((argc != 4 && !tree.indexed) || !absl::SimpleAtoi(argv[2], &tree.directories) ||
      !absl::SimpleAtoi(argv[3], &tree.layout_period) || tree.layout_period == 0) {
    std::fputs("usage: bulk_fill META_CONFIG DIRECTORIES LAYOUT_PERIOD [indexed]\n", stderr);
    return 2;
  }
  redfs::testing::Fill(argv[1], tree);
  return 0;
}

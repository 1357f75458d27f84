#include "server/meta/postgres/link.h"

#include <fcntl.h>
#include <libpq-fe.h>
#include <openssl/ssl.h>
#include <poll.h>

#include <algorithm>

#include "absl/strings/str_join.h"
#include "absl/strings/str_split.h"
#include "base/check.h"
#include "base/threads.h"

namespace redfs::meta::postgres {
namespace {

constexpr int kBinary = 1;
constexpr uint32_t kByteaType = 17;

// Whatever the server, the role or the connection string say: commits wait for the disk and for the
// synchronous standbys; the server notices a dead client, whose locks would stop a takeover; and
// plans use the index even if they were made while the table was empty.
constexpr const char* kSessionSettings = R"(
  SELECT set_config('synchronous_commit', CASE current_setting('synchronous_commit')
                    WHEN 'remote_apply' THEN 'remote_apply' ELSE 'on' END, false);
  SET default_transaction_isolation = 'read committed';
  SET client_min_messages = warning;
  SET statement_timeout = 0;
  SET idle_in_transaction_session_timeout = 0;
  SET lock_timeout = '2s';
  SET tcp_keepalives_idle = 2;
  SET tcp_keepalives_interval = 1;
  SET tcp_user_timeout = 4000;
  SET plan_cache_mode = force_generic_plan;
  SET enable_seqscan = off;
  SET enable_bitmapscan = off;
  SET max_parallel_workers_per_gather = 0;
  SET jit = off)";

void AppendBigEndian(std::string& bytes, uint64_t number, int size) {
  for (int i = size - 1; i >= 0; --i) bytes.push_back(static_cast<char>(number >> (8 * i)));
}

std::string OneLine(const char* message) {
  if (message == nullptr) return "no reason was given";
  return absl::StrJoin(absl::StrSplit(message, absl::ByAnyChar(" \t\n"), absl::SkipEmpty()), " ");
}

std::string MessageOf(const PGresult* result) {
  const char* const primary = PQresultErrorField(result, PG_DIAG_MESSAGE_PRIMARY);
  return OneLine(primary != nullptr ? primary : PQresultErrorMessage(result));
}

// A commit whose wait for the standby was cancelled succeeds, with nothing but a warning.
void NoteWarning(void* trouble, const PGresult* notice) {
  *static_cast<std::string*>(trouble) = MessageOf(notice);
}

// Blocks. Returns a connection even if it has failed.
PGconn* Dial(const Target::Settings& settings) {
  std::vector<const char*> keys;
  std::vector<const char*> values;
  for (const auto& [key, value] : settings) {
    keys.push_back(key.c_str());
    values.push_back(value.c_str());
  }
  keys.push_back(nullptr);
  values.push_back(nullptr);
  return PQconnectdbParams(keys.data(), values.data(), /*expand_dbname=*/0);
}

}  // namespace

Statement& Statement::Number(uint64_t number) {
  AppendBigEndian(parameters.emplace_back(), number, 8);
  return *this;
}

Statement& Statement::Bytes(std::string_view bytes) {
  parameters.emplace_back(bytes);
  return *this;
}

Statement& Statement::Array(const std::vector<std::string_view>& values) {
  std::string& bytes = parameters.emplace_back();
  // Dimensions, whether there are nulls, the elements' type, their number, and the first index.
  for (const size_t word : {size_t{1}, size_t{0}, size_t{kByteaType}, values.size(), size_t{1}}) {
    AppendBigEndian(bytes, word, 4);
  }
  for (const std::string_view value : values) {
    AppendBigEndian(bytes, value.size(), 4);
    bytes.append(value);
  }
  return *this;
}

Rows::Rows(pg_result* result) : result_(result, PQclear) {}

size_t Rows::size() const { return PQntuples(result_.get()); }

std::string_view Rows::Bytes(size_t row, int column) const {
  REDFS_CHECK(row < size());
  const int index = static_cast<int>(row);
  return {PQgetvalue(result_.get(), index, column),
          static_cast<size_t>(PQgetlength(result_.get(), index, column))};
}

uint64_t Rows::Number(size_t row, int column) const {
  uint64_t number = 0;
  for (const char byte : Bytes(row, column)) number = number << 8 | static_cast<uint8_t>(byte);
  return number;
}

Link::Link(Target& target) : target_(target), connection_(nullptr, PQfinish) {}

Link::~Link() {
  REDFS_CHECK(!running_);
  Close();
}

void Link::Close() {
  if (running_) {
    if (trouble_.empty()) trouble_ = "the connection was given up";
    if (watch_ != nullptr) watch_->Wake();
    return;
  }
  watch_ = nullptr;
  socket_ = Fd();
  connection_ = nullptr;
  prepared_.clear();
}

void Link::DistrustHost() {
  if (target_.preferred() == host_) target_.Prefer(host_ + 1);
}

Task<absl::StatusOr<std::vector<Rows>>> Link::Run(std::vector<Statement> statements,
                                                  Duration limit) {
  REDFS_CHECK(!running_);
  running_ = true;
  trouble_.clear();
  const bool fresh = connection_ == nullptr;
  absl::Status status;
  if (fresh) status = co_await Connect();

  Timer patience;
  patience.Set(limit, [this] {
    trouble_ = "it did not answer in time; is a synchronous standby missing?";
    DistrustHost();
    Close();
  });
  if (fresh && status.ok()) {
    std::vector<Statement> settings;
    static const std::vector<std::string> kSettings = absl::StrSplit(kSessionSettings, ';');
    for (const std::string& sql : kSettings) settings.emplace_back(sql.c_str());
    status = (co_await Exchange(settings)).status();
  }
  absl::StatusOr<std::vector<Rows>> rows = std::vector<Rows>();
  if (status.ok()) rows = co_await Exchange(statements);
  status.Update(rows.status());
  running_ = false;
  if (status.ok()) co_return rows;
  Close();
  co_return Annotate(status, "PostgreSQL at " + target_.name());
}

Task<absl::StatusOr<Rows>> Link::RunOne(Statement statement, Duration limit) {
  std::vector<Statement> statements;
  statements.push_back(std::move(statement));
  CO_ASSIGN_OR_RETURN(std::vector<Rows> rows, co_await Run(std::move(statements), limit));
  co_return std::move(rows.front());
}

// libpq's own way of connecting without blocking still blocks on DNS, and has no time limit.
Task<absl::Status> Link::Connect() {
  WorkerPool dialer("pg-connect", 1);
  const std::function<void()> dial = [this] { connection_.reset(Dial(target_.hosts()[host_])); };
  std::vector<std::string> failures;
  const size_t first = target_.preferred();
  for (size_t i = 0; i < target_.hosts().size() && trouble_.empty(); ++i) {
    host_ = (first + i) % target_.hosts().size();
    co_await dialer.Run(dial);
    PGconn* const connection = connection_.get();
    if (PQstatus(connection) != CONNECTION_OK) {
      failures.push_back(OneLine(PQerrorMessage(connection)));
      continue;
    }
    target_.Prefer(host_);
    PQsetNoticeReceiver(connection, NoteWarning, &trouble_);
    if (PQsetnonblocking(connection, 1) != 0 || PQenterPipelineMode(connection) != 1) {
      co_return Broken();
    }
    // libpq closes its descriptor when it likes, and the watch needs one that stays.
    socket_ = Fd(fcntl(PQsocket(connection), F_DUPFD_CLOEXEC, 0));
    if (!socket_.valid()) co_return absl::UnavailableError("this process has too many open files");
    watch_ = std::make_unique<FdWatch>(socket_.get());
    co_return absl::OkStatus();
  }
  if (!trouble_.empty()) co_return Broken();
  std::ranges::sort(failures);
  co_return absl::UnavailableError(absl::StrJoin(failures, "; "));
}

Task<absl::StatusOr<std::vector<Rows>>> Link::Exchange(const std::vector<Statement>& statements) {
  PGconn* const connection = connection_.get();
  std::vector<bool> wanted;  // For each result that is to come.
  for (const Statement& statement : statements) {
    const auto [entry, is_new] = prepared_.try_emplace(statement.sql);
    std::string& name = entry->second;
    if (is_new) {
      name = fmt::format("s{}", prepared_.size());
      if (PQsendPrepare(connection, name.c_str(), statement.sql, 0, nullptr) != 1) {
        co_return Broken();
      }
      wanted.push_back(false);
    }
    std::vector<const char*> values;
    std::vector<int> lengths;
    for (const std::string& parameter : statement.parameters) {
      values.push_back(parameter.data());
      lengths.push_back(static_cast<int>(parameter.size()));
    }
    const std::vector<int> formats(values.size(), kBinary);
    if (PQsendQueryPrepared(connection, name.c_str(), static_cast<int>(values.size()),
                            values.data(), lengths.data(), formats.data(), kBinary) != 1) {
      co_return Broken();
    }
    wanted.push_back(true);
  }
  if (PQpipelineSync(connection) != 1) co_return Broken();
  CO_RETURN_IF_ERROR(co_await Flush());

  std::vector<Rows> all;
  for (size_t index = 0;; ++index) {
    CO_ASSIGN_OR_RETURN(PGresult* const result, co_await NextResult());
    Rows rows(result);
    const ExecStatusType outcome = PQresultStatus(result);
    if (outcome == PGRES_PIPELINE_SYNC && all.size() == statements.size()) co_return all;
    if ((outcome != PGRES_TUPLES_OK && outcome != PGRES_COMMAND_OK) || index == wanted.size()) {
      co_return absl::UnavailableError(MessageOf(result));
    }
    if (wanted[index]) all.push_back(std::move(rows));
  }
}

Task<absl::Status> Link::Flush() {
  // The server may stop reading until its answers are read, which does not make the socket
  // writable. PQflush() reads them, so it is also tried now and then.
  constexpr Duration kRetryPeriod = std::chrono::milliseconds(5);
  Timer retry;
  while (trouble_.empty()) {
    const int unsent = PQflush(connection_.get());
    if (unsent == 0) co_return absl::OkStatus();
    if (unsent < 0) break;
    retry.Set(kRetryPeriod, [this] { watch_->Wake(); });
    co_await watch_->Writable();
  }
  co_return Broken();
}

Task<absl::StatusOr<pg_result*>> Link::NextResult() {
  PGconn* const connection = connection_.get();
  bool between_statements = false;
  while (true) {
    const bool busy = PQisBusy(connection) != 0;  // Parses what has come, warnings too.
    if (!trouble_.empty()) break;
    if (!busy) {
      if (PGresult* const result = PQgetResult(connection)) co_return result;
      if (std::exchange(between_statements, true)) break;
      continue;
    }
    if (PQconsumeInput(connection) != 1) break;
    // The watch reports only new bytes, and libpq need not have taken all the old ones.
    if (PQisBusy(connection) != 0 && trouble_.empty() && !HasInput()) co_await watch_->Readable();
  }
  co_return Broken();
}

bool Link::HasInput() const {
  pollfd socket = {.fd = socket_.get(), .events = POLLIN};
  if (poll(&socket, 1, 0) != 0) return true;
  const auto* const tls = static_cast<const SSL*>(PQsslStruct(connection_.get(), "OpenSSL"));
  return tls != nullptr && SSL_pending(tls) > 0;
}

absl::Status Link::Broken() const {
  return absl::UnavailableError(trouble_.empty() ? OneLine(PQerrorMessage(connection_.get()))
                                                 : trouble_);
}

}  // namespace redfs::meta::postgres

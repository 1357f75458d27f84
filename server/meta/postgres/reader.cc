#include "server/meta/postgres/reader.h"

#include "base/metrics.h"

namespace redfs::meta::postgres {
namespace {

Histogram read_seconds("meta_database_read_seconds");

// A dead host is noticed much sooner, by TCP.
constexpr Duration kRoundLimit = std::chrono::seconds(30);

// A few milliseconds of work. A crowd of callers then makes several rounds, and the database works
// on one while this server answers those of the last.
constexpr size_t kKeysPerRound = 256;
constexpr size_t kStatementsPerRound = 128;

}  // namespace

struct Reader::Round {
  std::vector<std::string_view> keys;  // Their callers own them.
  std::vector<Statement> statements;
  size_t callers = 0;

  std::optional<absl::Status> outcome;
  std::vector<Rows> rows;  // Of each statement.
  absl::flat_hash_map<std::string_view, std::string_view> values;
  Condition ended;
};

std::shared_ptr<Reader::Round> Reader::Join() {
  if (next_ == nullptr || next_->keys.size() >= kKeysPerRound ||
      next_->statements.size() >= kStatementsPerRound) {
    next_ = std::make_shared<Round>();
  }
  return next_;
}

Task<absl::StatusOr<std::vector<std::optional<std::string>>>> Reader::Get(
    std::vector<std::string> keys) {
  const std::shared_ptr<Round> round = Join();
  round->keys.insert(round->keys.end(), keys.begin(), keys.end());
  CO_RETURN_IF_ERROR(co_await Await(*round));
  std::vector<std::optional<std::string>> values(keys.size());
  for (size_t i = 0; i < keys.size(); ++i) {
    const auto found = round->values.find(keys[i]);
    if (found != round->values.end()) values[i] = found->second;
  }
  co_return values;
}

Task<absl::StatusOr<std::vector<KeyValue>>> Reader::Scan(KeyRange range, size_t limit) {
  Statement select = SelectRange(range, limit);
  CO_ASSIGN_OR_RETURN(const Rows rows, co_await Query(std::move(select)));
  std::vector<KeyValue> pairs;
  pairs.reserve(rows.size());
  for (size_t i = 0; i < rows.size(); ++i) {
    pairs.push_back({std::string(rows.Bytes(i, 0)), std::string(rows.Bytes(i, 1))});
  }
  co_return pairs;
}

Task<absl::StatusOr<Rows>> Reader::Query(Statement statement) {
  const std::shared_ptr<Round> round = Join();
  const size_t index = round->statements.size();
  round->statements.push_back(std::move(statement));
  CO_RETURN_IF_ERROR(co_await Await(*round));
  co_return std::move(round->rows[index]);
}

// The first to join a round runs it for all.
Task<absl::Status> Reader::Await(Round& round) {
  ++callers_;
  if (round.callers++ > 0) {
    while (!round.outcome) co_await round.ended.Wait();
    co_return *round.outcome;
  }
  Mutex::Guard turn = co_await turn_.Lock();
  if (next_.get() == &round) co_await Yield();  // It has room for more.
  if (next_.get() == &round) next_ = nullptr;
  round.outcome = co_await Run(round);
  if (!round.outcome->ok()) {
    link_.Close();
    if (mode_ == Mode::kSnapshot) failure_ = *round.outcome;
  }
  callers_ -= round.callers;
  turn.reset();  // First, so that a full round leaves before this one's callers resume.
  round.ended.NotifyAll();
  co_return *round.outcome;
}

Task<absl::Status> Reader::Run(Round& round) {
  if (closed_) co_return absl::UnavailableError("the metadata store has been closed");
  CO_RETURN_IF_ERROR(failure_);
  const Histogram::Timer timer(read_seconds);
  const Position least = least_;
  const bool latest = mode_ == Mode::kLatest;
  const bool begins = latest || !std::exchange(in_snapshot_, true);

  std::vector<Statement> statements = std::move(round.statements);
  const size_t values_at = statements.size();
  if (!round.keys.empty()) statements.push_back(SelectKeys(round.keys));
  if (begins) {
    statements.insert(statements.begin(), {Statement("BEGIN ISOLATION LEVEL REPEATABLE READ"),
                                           SelectPosition(least.identity)});
  }
  if (latest) statements.emplace_back("COMMIT");
  CO_ASSIGN_OR_RETURN(round.rows, co_await link_.Run(std::move(statements), kRoundLimit));
  if (begins) {
    const Position found = PositionOf(round.rows[1]);
    if (found.identity != least.identity || found.sequence < least.sequence ||
        (least.term != 0 && found.term != least.term)) {
      co_return absl::UnavailableError(target_.name() + " is not as this server last saw it");
    }
    round.rows.erase(round.rows.begin(), round.rows.begin() + 2);
  }

  if (round.keys.empty()) co_return absl::OkStatus();
  const Rows& found = round.rows[values_at];
  for (size_t i = 0; i < found.size(); ++i) round.values[found.Bytes(i, 0)] = found.Bytes(i, 1);
  co_return absl::OkStatus();
}

Task<> Reader::EndSnapshot() {
  if (std::exchange(in_snapshot_, false) && failure_.ok() && !closed_) {
    // If this fails, the connection's end does as well.
    (co_await link_.RunOne(Statement("COMMIT"), kRoundLimit)).IgnoreError();
  }
  failure_ = absl::OkStatus();
}

void Reader::Close() {
  closed_ = true;
  link_.Close();
}

}  // namespace redfs::meta::postgres

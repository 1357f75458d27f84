#include "server/meta/postgres/backend.h"

#include <set>

#include "base/random.h"
#include "server/meta/postgres/standby_store.h"
#include "server/meta/postgres/term_store.h"
#include "server/meta/state_directory.h"

namespace redfs::meta::postgres {
namespace {

constexpr size_t kMaxFileDatabases = 64;
constexpr Duration kReleaseLimit = std::chrono::seconds(1);
constexpr int kIdleChecksPerLease = 10;

// What outlasts a term.
struct Database {
  explicit Database(Target parsed) : target(std::move(parsed)) {}

  Target target;
  Link link{target};
  std::shared_ptr<StandbyStore> standby_store = std::make_shared<StandbyStore>(target);
  std::optional<Head> head;   // As last seen.
  uint64_t acknowledged = 0;  // The last batch that this process has seen to be durable.
};

using Databases = std::deque<Database>;  // That of the names comes first.

// When calls last came, and when this server last made way for another.
struct Demand {
  Instant called_at;
  Instant yielded_at;
};

template <typename Store>
Stores AsStores(const std::vector<std::shared_ptr<Store>>& stores) {
  return Stores(stores.front(), {stores.begin() + 1, stores.end()});
}

class LeasedTerm final : public Term {
 public:
  LeasedTerm(Databases& databases, Demand& demand, Duration lease, Duration claimed_at,
             uint64_t cache_bytes)
      : databases_(databases), demand_(demand), tenure_(lease, databases.size(), claimed_at) {
    for (Database& database : databases) {
      const Head& head = *database.head;
      term_ = head.term;
      if (head.sequence < database.acknowledged) {
        LogError("{} has lost commits that it had acknowledged; is its standby synchronous?",
                 database.target.name());
        went_back_ = true;
      }
      parts_.push_back(std::make_shared<TermStore>(
          database.target, Position{head.identity, head.term, head.sequence}, tenure_,
          parts_.size(), cache_bytes / databases.size()));
    }
    stores_ = AsStores(parts_);
  }

  Task<absl::Status> Start() {
    tasks_.Spawn(CloseAtEnd());
    tasks_.Spawn(YieldIfUnreachable());
    std::vector<Task<absl::Status>> starts;
    for (const auto& part : parts_) starts.push_back(part->Start());
    const absl::Status status = co_await AllOf(std::move(starts));
    started_ = status.ok();
    co_return status;
  }

  Stores& stores() override { return *stores_; }
  bool valid() const override { return tenure_.valid(); }
  bool went_back() const override { return went_back_; }

  Task<absl::Status> AwaitEnd() override {
    co_await tenure_.AwaitEnd();
    co_return tenure_.Check();
  }

  Task<> Stop() override {
    const Mutex::Guard alone = co_await stopping_.Lock();
    if (tasks_.stopping()) co_return;
    if (tenure_.valid()) let_go_ = true;
    tenure_.End("it is stopping");
    co_await tasks_.Stop();
    for (size_t i = 0; i < parts_.size(); ++i) {
      co_await parts_[i]->Join();
      // A term that never served leaves it to the next to see that a database has gone back.
      if (started_) databases_[i].acknowledged = parts_[i]->committer().durable();
    }
    // If this fails, the lease runs out.
    if (let_go_) (co_await Release(databases_.front().link, term_, kReleaseLimit)).IgnoreError();
  }

 private:
  Task<> CloseAtEnd() {
    co_await tenure_.AwaitEnd();
    for (const auto& part : parts_) part->Close();
  }

  // Data nodes call every second. A server that reaches the databases, but that nobody else can
  // reach, would otherwise hold the lease for ever.
  Task<> YieldIfUnreachable() {
    const Instant began_at = Clock::now();
    while (co_await tasks_.Sleep(tenure_.lease() / kIdleChecksPerLease)) {
      const Instant quiet_since = std::max(began_at, demand_.called_at);
      const Duration patience = std::max<Duration>(tenure_.lease(), std::chrono::seconds(3));
      const bool wanted = parts_.front()->committer().knocked_at() > quiet_since + patience / 3;
      if (tenure_.valid() && wanted && Clock::now() > quiet_since + patience) {
        let_go_ = true;
        demand_.yielded_at = Clock::now();
        tenure_.End("calls reach a standby, and none reach this server");
      }
    }
  }

  Databases& databases_;
  Demand& demand_;
  Tenure tenure_;
  uint64_t term_ = 0;
  bool went_back_ = false;
  bool started_ = false;
  bool let_go_ = false;
  std::vector<std::shared_ptr<TermStore>> parts_;
  std::optional<Stores> stores_;
  Mutex stopping_;
  TaskScope tasks_;
};

template <typename... Args>
absl::Status Refusal(fmt::format_string<Args...> format, Args&&... args) {
  return absl::FailedPreconditionError(fmt::format(format, std::forward<Args>(args)...));
}

class PostgresBackend final : public Backend {
 public:
  PostgresBackend(const MetaOptions& options, std::vector<Target> targets, StateDirectory state,
                  uint64_t holder, bool replacing)
      : cluster_(Raw(options.cluster)),
        lease_(options.term_lease),
        cache_bytes_(options.memory_bytes / 2),
        state_(std::move(state)),
        holder_(holder),
        replacing_(replacing) {
    std::vector<std::shared_ptr<StandbyStore>> stores;
    for (Target& target : targets) {
      stores.push_back(databases_.emplace_back(std::move(target)).standby_store);
    }
    standby_stores_ = AsStores(stores);
  }

  Task<absl::StatusOr<std::unique_ptr<Term>>> TryBeginTerm() override {
    absl::Status surveyed = co_await Survey();
    verified_ = surveyed.ok() && names().head->served_term != 0;
    CO_RETURN_IF_ERROR(surveyed);
    if (verified_) {
      CO_RETURN_IF_ERROR(state_.SetUsesDatabase(true));
      for (Database& database : databases_) database.standby_store->Expect(*database.head);
    }
    if (IsVacant()) co_return co_await TakeOver();
    if (std::exchange(answered_call_at_, demand_.called_at) != demand_.called_at) {
      CO_RETURN_IF_ERROR(co_await Knock(names().link, lease_));
    }
    co_return std::unique_ptr<Term>();
  }

  void NoteCall() override { demand_.called_at = Loop::Current().now(); }

  Stores* shared_stores() override { return verified_ ? &*standby_stores_ : nullptr; }

  void Interrupt() override {
    for (Database& database : databases_) {
      database.link.Close();
      database.standby_store->Close();
    }
  }

 private:
  Database& names() { return databases_.front(); }

  Task<absl::Status> Look(Database& database) {
    CO_ASSIGN_OR_RETURN(database.head, co_await Inspect(database.link, database.target, lease_));
    if (!database.head || database.head->cluster == cluster_) co_return absl::OkStatus();
    co_return Refusal(
        "the database {} belongs to cluster {:016x}, not {:016x}; check the configuration",
        database.target.name(), database.head->cluster, cluster_);
  }

  // Reads every head, checks that the databases belong together, and gives a new cluster's names
  // their tables.
  Task<absl::Status> Survey() {
    for (Database& database : databases_) CO_RETURN_IF_ERROR(co_await Look(database));
    if (!names().head) CO_RETURN_IF_ERROR(co_await Look(names()));  // A rival may have made all.
    if (!names().head) CO_RETURN_IF_ERROR(co_await Found());
    const Head& head = *names().head;
    if (!head.holds_names) {
      co_return Refusal("{} is a file database, and holds no names; check `database`",
                        names().target.name());
    }
    if (head.file_databases.size() != databases_.size() - 1) {
      co_return Refusal(
          "the database {} goes with {} file databases, and {} are configured; check `database` "
          "and `file_databases`, or change their number through a backup and a restore",
          names().target.name(), head.file_databases.size(), databases_.size() - 1);
    }
    for (size_t place = 1; place < databases_.size(); ++place) {
      CO_RETURN_IF_ERROR(CheckFileDatabase(place));
    }
    co_return absl::OkStatus();
  }

  Task<absl::Status> Found() {
    for (const Database& database : databases_) {
      if (!database.head) continue;
      co_return Refusal("the database {} is empty, but {} holds files; check `database`",
                        names().target.name(), database.target.name());
    }
    if (!replacing_) {
      CO_RETURN_IF_ERROR(Annotate(state_.CheckUnused(), "the database " + names().target.name()));
    }
    Head head{.cluster = cluster_, .identity = RandomId(), .holds_names = true};
    head.file_databases.resize(databases_.size() - 1);
    std::ranges::generate(head.file_databases, RandomId);
    CO_RETURN_IF_ERROR(co_await CreateTables(names().link, head, lease_));
    CO_RETURN_IF_ERROR(co_await Look(names()));
    co_return names().head ? absl::OkStatus() : absl::UnavailableError("the new tables have gone");
  }

  absl::Status CheckFileDatabase(size_t place) {
    const Database& database = databases_[place];
    const Head& of_names = *names().head;
    const std::string subject = fmt::format("file database {}, {},", place, database.target.name());
    if (!database.head) {
      if (of_names.served_term == 0) return absl::OkStatus();
      return Refusal("{} is empty; check `file_databases`, or restore it", subject);
    }
    const auto& identities = of_names.file_databases;
    const auto listed = std::ranges::find(identities, database.head->identity);
    if (listed == identities.end()) {
      return Refusal("{} is not one that {} goes with; check `file_databases`", subject,
                     names().target.name());
    }
    if (const size_t proper = listed - identities.begin() + 1; proper != place) {
      return Refusal("{} belongs in place {} of `file_databases`; put them in their order", subject,
                     proper);
    }
    if (database.head->term < of_names.served_term) {
      return Refusal(
          "{} is an old copy, from term {} of {}; use the current one, or `redfs restore`", subject,
          database.head->term, of_names.served_term);
    }
    return absl::OkStatus();
  }

  // Whether the last term is certain to be over, if the head is still as it was last seen.
  bool IsVacant() {
    const Head& head = *names().head;
    const Instant now = Clock::now();
    const std::pair sign(head.term, head.beat);
    if (std::exchange(last_sign_, sign) != sign) last_sign_at_ = now;
    if (demand_.yielded_at != Instant() && now < demand_.yielded_at + lease_) return false;
    return head.holder == 0 || head.holder == holder_ || now >= last_sign_at_ + head.lease;
  }

  Task<absl::StatusOr<std::unique_ptr<Term>>> TakeOver() {
    const Duration claimed_at = BootTime();
    const uint64_t term = names().head->term + 1;
    for (size_t place = 0; place < databases_.size(); ++place) {
      Database& database = databases_[place];
      if (!database.head) {
        const Head head{.cluster = cluster_, .identity = names().head->file_databases[place - 1]};
        CO_RETURN_IF_ERROR(co_await CreateTables(database.link, head, lease_));
        CO_RETURN_IF_ERROR(co_await Look(database));
        if (!database.head) co_return std::unique_ptr<Term>();
        CO_RETURN_IF_ERROR(CheckFileDatabase(place));
      }
      if (database.head->term >= term) co_return std::unique_ptr<Term>();
      CO_ASSIGN_OR_RETURN(const std::optional<uint64_t> sequence,
                          co_await Claim(database.link, *database.head, term, holder_, lease_));
      if (!sequence) co_return std::unique_ptr<Term>();
      database.head->term = term;
      database.head->sequence = *sequence;
    }
    auto begun =
        std::make_unique<LeasedTerm>(databases_, demand_, lease_, claimed_at, cache_bytes_);
    absl::Status started = co_await begun->Start();
    if (started.ok()) started = state_.SetUsesDatabase(true);
    if (started.ok()) {
      LogInfo("this metadata server is active, in term {}", term);
      co_return std::move(begun);
    }
    co_await begun->Stop();
    co_return started;
  }

  const uint64_t cluster_;
  const Duration lease_;
  const uint64_t cache_bytes_;
  const StateDirectory state_;
  const uint64_t holder_;  // A term that has this holder is of a process that has let go or died.
  const bool replacing_;
  Databases databases_;
  std::optional<Stores> standby_stores_;
  bool verified_ = false;
  std::pair<uint64_t, uint64_t> last_sign_;  // Of life, from the holder: its term and beat.
  Instant last_sign_at_;
  Demand demand_;
  Instant answered_call_at_;
};

}  // namespace

absl::StatusOr<std::unique_ptr<Backend>> OpenBackend(const MetaOptions& options, bool replacing) {
  if (options.file_databases.size() > kMaxFileDatabases) {
    return absl::InvalidArgumentError(
        fmt::format("there can be at most {} file databases", kMaxFileDatabases));
  }
  std::vector<std::string> strings = options.file_databases;
  strings.insert(strings.begin(), options.database);
  std::vector<Target> targets;
  std::set<std::string> seen;
  for (const std::string& text : strings) {
    ASSIGN_OR_RETURN(Target target, Target::Parse(text));
    if (!seen.insert(text).second) {
      return absl::InvalidArgumentError(
          fmt::format("the database {} is named twice; each holds one part", target.name()));
    }
    targets.push_back(std::move(target));
  }
  StateDirectory state(options.state_directory);
  ASSIGN_OR_RETURN(const uint64_t holder, state.Lock());
  return std::make_unique<PostgresBackend>(options, std::move(targets), std::move(state), holder,
                                           replacing);
}

}  // namespace redfs::meta::postgres

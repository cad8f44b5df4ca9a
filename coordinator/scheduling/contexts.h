// The resident contexts: whose each is, how long it is, who is using it, and when it expires.
#pragma once

#include <cstdint>
#include <functional>
#include <map>
#include <memory>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "absl/synchronization/mutex.h"
#include "absl/time/time.h"
#include "coordinator/scheduling/lease.h"
#include "ringattn/plan/valid_spec.h"

namespace ringattn::coordinator {

struct ContextLimits {
  int64_t count = 256;  // Each takes a thread here for each of its ranks, and one on each rank.
  absl::Duration idle = absl::Minutes(10);
};

// A context's memory on its ranks, which they free when this is destroyed.
class ContextShards {
 public:
  virtual ~ContextShards() = default;

  // Its K and V when full.
  virtual const internal::ValidSpec& shape() const = 0;
  virtual const std::vector<int>& ranks() const = 0;
  // For any thread. Once false, it stays so.
  virtual bool intact() const = 0;
  // A call's tasks keep the shards on their ranks, and so must keep this too.
  virtual Lease memory() const { return nullptr; }
};

// One call's use of a context, which meanwhile does not expire and keeps its memory.
struct ContextUse {
  std::string id;
  std::shared_ptr<const ContextShards> shards;
  int64_t tokens = 0;
  absl::Duration idle;
  Lease lease;

  // DATA_LOSS unless the shards are intact.
  absl::Status Check() const;
};

// For any thread. An `owner` names a credential, and sees no context of another.
class Contexts {
 public:
  enum class Access { kRead, kWrite };
  using Hold =
      std::function<absl::StatusOr<std::shared_ptr<const ContextShards>>(const std::string& id)>;

  explicit Contexts(const ContextLimits& limits) : limits_(limits) {}

  // Calls `hold`, unless there are too many contexts already. A `client` that has few of them then
  // takes the place of the one that has gone unused for longest, among those of the client that has
  // most.
  absl::StatusOr<ContextUse> Create(const std::string& owner, absl::Duration idle, const Hold& hold,
                                    size_t client = 0);

  // Readers share a context. A writer waits to have it alone, and later readers wait for it.
  absl::StatusOr<ContextUse> Use(const std::string& id, const std::string& owner, Access access,
                                 const CancelCheck& cancelled);

  // For a writer.
  void SetTokens(ContextUse& use, int64_t tokens);
  // For one that may have replaced rows on only some of the ranks.
  void Spoil(const ContextUse& use);

  // Calls that are using it finish first.
  absl::Status Drop(const std::string& id, const std::string& owner);

  // Drops those that have expired, and frees what is left of those that were lost.
  void Tick(absl::Time now);

  // Of those that hold memory.
  int64_t count() const;

 private:
  struct Entry {
    std::string owner;
    absl::Duration idle;
    std::shared_ptr<const ContextShards> shards;  // Null once lost.
    absl::Time last_used;
    size_t client = 0;  // That created it.
    absl::Status loss;  // If it was lost although its ranks are whole.
    int64_t tokens = 0;
    int users = 0;
    bool claimed = false;  // By a writer, which may be waiting for the users to leave.
  };

  absl::StatusOr<std::shared_ptr<Entry>> Find(const std::string& id, const std::string& owner) const
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  ContextUse Enter(const std::string& id, const std::shared_ptr<Entry>& entry, Access access)
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  // Null if no context has to give way to one of `client`.
  Entry* FindSurplus(size_t client) const ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  int64_t CountHeld() const ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);

  const ContextLimits limits_;
  mutable absl::Mutex mutex_;  // Also guards each entry.
  absl::CondVar changed_;
  std::map<std::string, std::shared_ptr<Entry>> entries_ ABSL_GUARDED_BY(mutex_);
  int64_t creating_ ABSL_GUARDED_BY(mutex_) = 0;
};

}  // namespace ringattn::coordinator

#include "coordinator/scheduling/contexts.h"

#include <algorithm>
#include <random>
#include <utility>

#include "absl/cleanup/cleanup.h"
#include "absl/time/clock.h"
#include "base/status_macros.h"
#include "coordinator/requests/request_limits.h"

namespace ringattn::coordinator {
namespace {

// Clients that share a credential cannot guess each other's.
std::string RandomId() {
  std::random_device random;
  std::string id;
  for (int word = 0; word < 4; ++word) absl::StrAppend(&id, absl::Hex(random(), absl::kZeroPad8));
  return id;
}

absl::Status Lost(const char* cause = "a rank has died, or left, with its part of it") {
  return absl::DataLossError(absl::StrCat("the context is lost, as ", cause,
                                          ": create it again, and append its keys and values"));
}

}  // namespace

absl::Status ContextUse::Check() const { return shards->intact() ? absl::OkStatus() : Lost(); }

absl::StatusOr<ContextUse> Contexts::Create(const std::string& owner, absl::Duration idle,
                                            const Hold& hold, size_t client) {
  const absl::Status full = absl::ResourceExhaustedError(absl::StrCat(
      "the service has ", limits_.count, " contexts, which is its limit: drop one first"));
  {
    const absl::MutexLock lock(&mutex_);
    if (CountHeld() + creating_ >= limits_.count && FindSurplus(client) == nullptr) return full;
    ++creating_;
  }
  const absl::Cleanup done = [this] {
    const absl::MutexLock lock(&mutex_);
    --creating_;
  };
  const std::string id = RandomId();
  ASSIGN_OR_RETURN(std::shared_ptr<const ContextShards> shards, hold(id));
  const auto entry =
      std::make_shared<Entry>(Entry{owner, idle, std::move(shards), absl::Now(), client});
  std::shared_ptr<const ContextShards> freed;  // After the lock.
  const absl::MutexLock lock(&mutex_);
  if (CountHeld() >= limits_.count) {
    Entry* const surplus = FindSurplus(client);
    if (surplus == nullptr) return full;
    surplus->loss = Lost("its client had more than its share of --max-contexts");
    freed = std::move(surplus->shards);
  }
  entries_[id] = entry;
  return Enter(id, entry, Access::kRead);
}

// The client that has most keeps at least as many as the newcomer then has.
Contexts::Entry* Contexts::FindSurplus(size_t client) const {
  std::map<size_t, int64_t> counts;
  for (const auto& [id, entry] : entries_) counts[entry->client] += entry->shards != nullptr;
  const auto order = [&](const Entry& entry) {
    return std::pair(-counts[entry.client], entry.last_used);
  };
  Entry* found = nullptr;
  for (const auto& [id, entry] : entries_) {
    if (entry->shards == nullptr || entry->users > 0) continue;
    if (counts[entry->client] < counts[client] + 2) continue;
    if (found == nullptr || order(*entry) < order(*found)) found = entry.get();
  }
  return found;
}

absl::StatusOr<std::shared_ptr<Contexts::Entry>> Contexts::Find(const std::string& id,
                                                                const std::string& owner) const {
  const auto found = entries_.find(id);
  if (found != entries_.end() && found->second->owner == owner) return found->second;
  return absl::NotFoundError(absl::StrCat(
      "there is no context ", Quoted(id),
      ": it has expired or was dropped, the service has restarted, or another credential made it"));
}

absl::StatusOr<ContextUse> Contexts::Use(const std::string& id, const std::string& owner,
                                         Access access, const CancelCheck& cancelled) {
  const absl::MutexLock lock(&mutex_);
  ASSIGN_OR_RETURN(const std::shared_ptr<Entry> entry, Find(id, owner));
  const auto await = [&](const auto& ready) -> absl::Status {
    for (;; changed_.WaitWithTimeout(&mutex_, CancelPollPeriod(0))) {
      RETURN_IF_ERROR(Find(id, owner).status());
      RETURN_IF_ERROR(entry->loss);
      if (entry->shards == nullptr || !entry->shards->intact()) return Lost();
      if (ready()) return absl::OkStatus();
      RETURN_IF_ERROR(cancelled());
    }
  };
  RETURN_IF_ERROR(await([&] { return !entry->claimed; }));
  if (access == Access::kWrite) {
    entry->claimed = true;
    if (absl::Status alone = await([&] { return entry->users == 0; }); !alone.ok()) {
      entry->claimed = false;
      return alone;
    }
  }
  return Enter(id, entry, access);
}

ContextUse Contexts::Enter(const std::string& id, const std::shared_ptr<Entry>& entry,
                           Access access) {
  ++entry->users;
  const auto leave = [this, entry, access](void*) {
    const absl::MutexLock lock(&mutex_);
    --entry->users;
    if (access == Access::kWrite) entry->claimed = false;
    entry->last_used = absl::Now();
    changed_.SignalAll();
  };
  return {id, entry->shards, entry->tokens, entry->idle, Lease(this, leave)};
}

void Contexts::SetTokens(ContextUse& use, int64_t tokens) {
  const absl::MutexLock lock(&mutex_);
  use.tokens = tokens;
  if (const auto found = entries_.find(use.id); found != entries_.end()) {
    found->second->tokens = tokens;
  }
}

void Contexts::Spoil(const ContextUse& use) {
  const absl::MutexLock lock(&mutex_);
  const auto found = entries_.find(use.id);
  if (found == entries_.end() || !use.shards->intact()) return;
  found->second->loss = Lost("an append failed while it replaced tokens");
  found->second->shards = nullptr;  // They last as long as `use`.
}

absl::Status Contexts::Drop(const std::string& id, const std::string& owner) {
  std::shared_ptr<const ContextShards> freed;  // After the lock.
  const absl::MutexLock lock(&mutex_);
  ASSIGN_OR_RETURN(const std::shared_ptr<Entry> entry, Find(id, owner));
  freed = std::move(entry->shards);
  entries_.erase(id);
  return absl::OkStatus();
}

// A lost context stays known until it would have expired, so that its owner learns why.
void Contexts::Tick(absl::Time now) {
  std::vector<std::shared_ptr<const ContextShards>> freed;  // After the lock.
  const absl::MutexLock lock(&mutex_);
  for (auto at = entries_.begin(); at != entries_.end();) {
    Entry& entry = *at->second;
    const bool expired = entry.users == 0 && now - entry.last_used > entry.idle;
    if (entry.shards != nullptr && (expired || !entry.shards->intact())) {
      freed.push_back(std::move(entry.shards));
    }
    at = expired ? entries_.erase(at) : std::next(at);
  }
}

int64_t Contexts::CountHeld() const {
  return std::ranges::count_if(entries_,
                               [](const auto& named) { return named.second->shards != nullptr; });
}

int64_t Contexts::count() const {
  const absl::MutexLock lock(&mutex_);
  return CountHeld();
}

}  // namespace ringattn::coordinator

#include "coordinator/scheduling/quota.h"

#include <algorithm>
#include <vector>

#include "absl/strings/str_cat.h"

namespace ringattn::coordinator {

Lease Quota::Take(const std::shared_ptr<Requester>& requester, int64_t amount, absl::Time now) {
  const absl::MutexLock lock(&mutex_);
  if (!MakeRoom(requester->client(), amount, now)) return nullptr;
  const auto holder = holders_.insert(holders_.begin(), {requester, amount});
  by_client_[requester->client()] += amount;
  used_ += amount;
  return MakeLease(mutex_, [this, holder] {
    used_ -= holder->amount;
    if (holder->evicted) {
      leaving_ -= holder->amount;
    } else {
      Uncount(*holder);
    }
    holders_.erase(holder);
  });
}

Lease Quota::TakeIfSpare(int64_t amount) {
  const absl::MutexLock lock(&mutex_);
  if (used_ >= limit_ / 2) return nullptr;
  used_ += amount;
  return MakeLease(mutex_, [this, amount] { used_ -= amount; });
}

// The client that has most keeps at least as much as the newcomer then has.
bool Quota::MakeRoom(size_t client, int64_t amount, absl::Time now) {
  int64_t lacking = std::min(used_ - leaving_, used_ - leaving_ + amount - limit_);
  if (lacking <= 0) return true;
  if (by_client_.empty()) return false;
  const auto [largest, most] =
      *std::ranges::max_element(by_client_, {}, [](const auto& share) { return share.second; });
  int64_t surplus = most - amount - (by_client_.contains(client) ? by_client_.at(client) : 0);
  std::vector<Holder*> victims;
  for (auto holder = holders_.begin(); holder != holders_.end() && lacking > 0; ++holder) {
    const Requester& other = *holder->requester;
    if (holder->evicted || other.client() == client) continue;
    const bool silent = !other.heard() && other.StalledFor(now) >= kPatience;
    if (!silent && (other.client() != largest || holder->amount > surplus)) continue;
    if (other.client() == largest) surplus -= holder->amount;
    lacking -= holder->amount;
    victims.push_back(&*holder);
  }
  if (lacking > 0) return false;
  for (Holder* victim : victims) {
    victim->evicted = true;
    leaving_ += victim->amount;
    Uncount(*victim);
    victim->requester->Evict(absl::ResourceExhaustedError(absl::StrCat(
        "the queue is full, and the call gave way so that another client has its share of ",
        flag_)));
  }
  return true;
}

void Quota::Uncount(const Holder& holder) {
  const size_t client = holder.requester->client();
  if ((by_client_[client] -= holder.amount) == 0) by_client_.erase(client);
}

int64_t Quota::used() const {
  const absl::MutexLock lock(&mutex_);
  return used_;
}

}  // namespace ringattn::coordinator

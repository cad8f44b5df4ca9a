#include "coordinator/scheduling/scheduler.h"

#include <algorithm>
#include <set>
#include <utility>

#include "absl/strings/str_cat.h"
#include "absl/time/clock.h"
#include "base/status_macros.h"

namespace ringattn::coordinator {
namespace {

absl::Status Stopping() { return absl::UnavailableError("the service is shutting down"); }

struct Size {
  int ranks = 0;  // 0 if the epoch lacks some that the job needs.
  int64_t bytes = 0;
};

absl::StatusOr<Size> ChooseSize(const Demand& demand, const Epoch& epoch, bool with_residents) {
  std::vector<int64_t> budgets;
  for (const auto& [rank, budget] : epoch.budgets) {
    if (demand.group.empty() || std::ranges::count(demand.group, rank) > 0) {
      budgets.push_back(budget);
    }
  }
  const int live = static_cast<int>(budgets.size());
  if (live < demand.cp_size) return Size{};
  std::ranges::sort(budgets, std::greater());

  const int most = demand.cp_size > 0 ? demand.cp_size : live;
  int ranks = demand.cp_size > 0 ? most : demand.worth(epoch);
  for (;; ranks = std::min(2 * ranks, most)) {
    const absl::StatusOr<int64_t> bytes = demand.bytes(epoch, ranks);
    if (bytes.ok() && *bytes <= budgets[ranks - 1]) return Size{ranks, *bytes};
    if (ranks < most) continue;
    RETURN_IF_ERROR(bytes.status());
    return absl::ResourceExhaustedError(absl::StrCat(
        "the job needs ", *bytes, " bytes on each of ", ranks, " ranks, but the limit is ",
        budgets[ranks - 1], " bytes", with_residents ? " beside the resident contexts" : ""));
  }
}

}  // namespace

void Scheduler::SetEpoch(std::shared_ptr<const Epoch> epoch) {
  const absl::MutexLock lock(&mutex_);
  if (epoch != nullptr && epoch != loaded_epoch_) {
    loaded_epoch_ = epoch;
    loads_.clear();
    running_ = 0;
  }
  epoch_ = std::move(epoch);
  for (Waiter& waiter : waiters_) waiter.wake.Signal();
}

void Scheduler::Drain() {
  const absl::MutexLock lock(&mutex_);
  draining_ = true;
  for (Waiter& waiter : waiters_) waiter.wake.Signal();
}

void Scheduler::WakeCancelled() {
  const absl::MutexLock lock(&mutex_);
  for (Waiter& waiter : waiters_) {
    if (!(*waiter.cancelled)().ok()) waiter.wake.Signal();
  }
  for (Turn& turn : turns_) {
    if (!turn.granted && !(*turn.cancelled)().ok()) turn.wake.Signal();
  }
}

Lease Scheduler::MakeLease(std::function<void()> release) {
  return {this, [this, release = std::move(release)](void*) {
            const absl::MutexLock lock(&mutex_);
            release();
          }};
}

absl::StatusOr<Lease> Scheduler::Enter() {
  const absl::MutexLock lock(&mutex_);
  if (draining_) return Stopping();
  if (calls_ >= options_.max_calls) {
    return absl::ResourceExhaustedError(
        absl::StrCat("the queue is full: the service has ", calls_, " calls, which is its limit"));
  }
  ++calls_;
  return MakeLease([this] { --calls_; });
}

absl::StatusOr<Reservation> Scheduler::Reserve(const Demand& demand, const CancelCheck& cancelled) {
  const absl::MutexLock lock(&mutex_);
  const auto waiter = waiters_.emplace(waiters_.end());
  waiter->cancelled = &cancelled;
  absl::StatusOr<Reservation> reservation = WaitForRoom(demand, cancelled, *waiter);
  waiters_.erase(waiter);
  WakeNext();
  return reservation;
}

absl::StatusOr<Reservation> Scheduler::WaitForRoom(const Demand& demand, const CancelCheck& cancelled,
                                                   Waiter& waiter) {
  absl::Time last_up = absl::Now();
  absl::Status refusal;  // By an epoch that lacks ranks, which may be back soon.
  while (true) {
    RETURN_IF_ERROR(cancelled());
    if (epoch_ != nullptr &&
        (epoch_ != waiter.epoch || resident_changes_ != waiter.resident_changes)) {
      const std::shared_ptr<const Epoch> epoch = epoch_;
      waiter.resident_changes = resident_changes_;
      Epoch room = *epoch;
      for (auto& [rank, budget] : room.budgets) budget = Budget(demand, rank);
      const bool shared = std::ranges::any_of(
          loads_, [](const auto& load) { return load.second.resident_bytes > 0; });
      mutex_.Unlock();  // Sizing plans the job, which can take a while.
      const absl::StatusOr<Size> size = ChooseSize(demand, room, shared);
      mutex_.Lock();
      refusal = size.status();
      if (epoch->whole || demand.cp_size > 0) RETURN_IF_ERROR(refusal);
      waiter.epoch = epoch;
      waiter.ranks = size.ok() ? size->ranks : 0;
      waiter.bytes = size.ok() ? size->bytes : 0;
      continue;
    }
    const bool up = epoch_ != nullptr && refusal.ok();
    if (up) last_up = absl::Now();
    if (epoch_ == nullptr || waiter.ranks == 0) {
      if (draining_) return Stopping();
      if (demand.cp_size == 0 && absl::Now() - last_up > options_.outage) {
        return refusal.ok() ? absl::UnavailableError("no rank is up") : refusal;
      }
    } else if (Next() == &waiter || demand.brief) {
      if (const std::vector<int> ranks = FindRoom(demand, waiter); !ranks.empty()) {
        const bool brief = demand.brief;
        const Load held = {.jobs = demand.resident ? 0 : 1,
                           .bytes = waiter.bytes,
                           .brief_bytes = brief ? waiter.bytes : 0,
                           .resident_bytes = demand.resident ? waiter.bytes : 0};
        return Reservation{epoch_, ranks, AddLoad(ranks, held),
                           brief ? nullptr : AddLoad(ranks, {.slots = 1})};
      }
    }
    waiter.wake.WaitWithTimeout(&mutex_, CancelPollPeriod(waiters_.size()));
    if (up) last_up = absl::Now();
  }
}

// Residents leave an eighth of each rank for jobs, or a full context could not be used.
int64_t Scheduler::Budget(const Demand& demand, int rank) {
  const int64_t whole = epoch_->budgets.at(rank);
  return whole - (demand.resident ? whole / 8 : 0) - loads_[rank].resident_bytes;
}

Scheduler::Waiter* Scheduler::Next() {
  for (Waiter& waiter : waiters_) {
    if (waiter.ranks > 0 && waiter.epoch == epoch_) return &waiter;
  }
  return nullptr;
}

void Scheduler::WakeNext() {
  if (Waiter* next = Next()) next->wake.Signal();
}

std::vector<int> Scheduler::FindRoom(const Demand& demand, const Waiter& waiter) {
  std::vector<int> ranks = demand.group;
  if (ranks.empty()) {
    for (const auto& [rank, budget] : epoch_->budgets) ranks.push_back(rank);
  }
  const int64_t overtaken = Next() == &waiter ? 0 : Next()->bytes;
  std::erase_if(ranks, [&](int rank) {
    const Load& load = loads_[rank];
    return (!demand.brief && load.slots >= options_.slots_per_rank) ||
           waiter.bytes > Budget(demand, rank) ||
           std::max(load.bytes, load.resident_bytes + load.brief_bytes + overtaken) + waiter.bytes >
               waiter.epoch->budgets.at(rank);
  });
  if (std::ssize(ranks) < waiter.ranks) return {};
  if (!demand.group.empty()) return ranks;
  std::ranges::stable_sort(
      ranks, {}, [&](int rank) { return std::pair(loads_[rank].jobs, loads_[rank].bytes); });
  return ChooseMembers(ranks, waiter.ranks, epoch_->hosts);
}

Lease Scheduler::AddLoad(const std::vector<int>& ranks, const Load& load) {
  const auto add = [this, ranks, load](int sign) {
    running_ += sign * load.jobs;
    if (load.resident_bytes > 0) ++resident_changes_;
    for (const int rank : ranks) {
      loads_[rank].jobs += sign * load.jobs;
      loads_[rank].slots += sign * load.slots;
      loads_[rank].bytes += sign * load.bytes;
      loads_[rank].brief_bytes += sign * load.brief_bytes;
      loads_[rank].resident_bytes += sign * load.resident_bytes;
    }
  };
  add(1);
  return MakeLease([this, add, epoch = loaded_epoch_] {
    if (epoch == loaded_epoch_) add(-1);
    WakeNext();
  });
}

// A turn is granted once no earlier one holds or wants any of its ranks.
void Scheduler::GrantTurns() {
  std::set<int> spoken_for;
  for (Turn& turn : turns_) {
    bool free = true;
    for (const int rank : turn.ranks) free &= spoken_for.insert(rank).second;
    if (free && !std::exchange(turn.granted, true)) turn.wake.Signal();
  }
}

absl::StatusOr<Lease> Scheduler::TakeTurn(const Reservation& reservation,
                                          const CancelCheck& cancelled) {
  const absl::MutexLock lock(&mutex_);
  const auto turn = turns_.emplace(turns_.end());
  turn->cancelled = &cancelled;
  turn->ranks = reservation.ranks;
  GrantTurns();
  absl::Status status = cancelled();
  while (status.ok() && !turn->granted) {
    turn->wake.WaitWithTimeout(&mutex_, CancelPollPeriod(turns_.size()));
    status = cancelled();
  }
  const auto end = [this, turn] {
    turns_.erase(turn);
    GrantTurns();
  };
  if (status.ok()) return MakeLease(end);
  end();
  return status;
}

std::shared_ptr<const Epoch> Scheduler::epoch() const {
  const absl::MutexLock lock(&mutex_);
  return epoch_;
}

Scheduler::Counts Scheduler::counts() const {
  const absl::MutexLock lock(&mutex_);
  return {calls_, static_cast<int>(waiters_.size()), running_};
}

}  // namespace ringattn::coordinator

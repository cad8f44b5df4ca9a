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

bool IsResident(const Job& job) { return job.kind == Job::Kind::kHoldContext; }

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

Lease Scheduler::EnterIfSpare() {
  const absl::MutexLock lock(&mutex_);
  if (calls_ >= options_.max_calls / 2) return nullptr;
  ++calls_;
  return MakeLease([this] { --calls_; });
}

absl::StatusOr<Reservation> Scheduler::Reserve(const Job& job, const CancelCheck& cancelled) {
  const absl::MutexLock lock(&mutex_);
  const auto waiter = waiters_.emplace(waiters_.end());
  waiter->cancelled = &cancelled;
  waiter->may_overtake = job.short_calls;
  absl::StatusOr<Reservation> reservation = WaitForRoom(job, cancelled, *waiter);
  waiters_.erase(waiter);
  WakeNext();
  return reservation;
}

absl::StatusOr<Reservation> Scheduler::WaitForRoom(const Job& job, const CancelCheck& cancelled,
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
      for (auto& [rank, budget] : room.budgets) budget = Budget(job, rank);
      const bool shared = std::ranges::any_of(
          loads_, [](const auto& load) { return load.second.resident_bytes > 0; });
      mutex_.Unlock();  // Placing plans the job, which can take a while.
      absl::StatusOr<std::optional<Placement>> placement = Place(job, room, shared);
      mutex_.Lock();
      refusal = placement.status();
      if (epoch->whole || job.execution.cp_size() > 0) RETURN_IF_ERROR(refusal);
      waiter.epoch = epoch;
      waiter.placement = std::move(placement).value_or(std::nullopt);
      continue;
    }
    const bool up = epoch_ != nullptr && refusal.ok();
    if (up) last_up = absl::Now();
    if (epoch_ == nullptr || !waiter.placement) {
      if (draining_) return Stopping();
      if (job.execution.cp_size() == 0 && absl::Now() - last_up > options_.outage) {
        return refusal.ok() ? absl::UnavailableError("no rank is up") : refusal;
      }
    } else if (Next() == &waiter || waiter.may_overtake) {
      if (const std::vector<int> ranks = FindRoom(job, waiter); !ranks.empty()) {
        const int64_t bytes = waiter.placement->bytes;
        return Reservation{
            epoch_,
            ranks,
            waiter.placement,
            AddLoad(ranks, IsResident(job) ? Load{.resident_bytes = bytes} : Load{.jobs = 1}),
            AddLoad(ranks, {.bytes = bytes, .short_bytes = job.short_calls ? bytes : 0}),
            job.short_calls ? nullptr : AddLoad(ranks, {.slots = 1})};
      }
    }
    waiter.wake.WaitWithTimeout(&mutex_, CancelPollPeriod(waiters_.size()));
    if (up) last_up = absl::Now();
  }
}

// Residents leave an eighth of each rank for jobs, or a full context could not be used.
int64_t Scheduler::Budget(const Job& job, int rank) {
  const int64_t whole = epoch_->budgets.at(rank);
  return whole - (IsResident(job) ? whole / 8 : 0) - loads_[rank].resident_bytes;
}

Scheduler::Waiter* Scheduler::Next() {
  for (Waiter& waiter : waiters_) {
    if (waiter.placement && waiter.epoch == epoch_) return &waiter;
  }
  return nullptr;
}

void Scheduler::WakeNext() {
  const Waiter* next = Next();
  for (Waiter& waiter : waiters_) {
    if (&waiter == next || waiter.may_overtake) waiter.wake.Signal();
  }
}

std::vector<int> Scheduler::FindRoom(const Job& job, const Waiter& waiter) {
  std::vector<int> ranks = job.cp_group;
  if (ranks.empty()) {
    for (const auto& [rank, budget] : epoch_->budgets) ranks.push_back(rank);
  }
  const int64_t overtaken = Next() == &waiter ? 0 : Next()->placement->bytes;
  const int64_t bytes = waiter.placement->bytes;
  std::erase_if(ranks, [&](int rank) {
    const Load& load = loads_[rank];
    return (!job.short_calls && load.slots >= options_.slots_per_rank) ||
           bytes > Budget(job, rank) ||
           std::max(load.bytes, load.resident_bytes + load.short_bytes + overtaken) + bytes >
               waiter.epoch->budgets.at(rank);
  });
  if (std::ssize(ranks) < waiter.placement->ranks) return {};
  if (!job.cp_group.empty()) return ranks;
  std::ranges::stable_sort(
      ranks, {}, [&](int rank) { return std::pair(loads_[rank].jobs, loads_[rank].bytes); });
  return ChooseMembers(ranks, waiter.placement->ranks, epoch_->hosts);
}

Lease Scheduler::AddLoad(const std::vector<int>& ranks, const Load& load) {
  const auto add = [this, ranks, load](int sign) {
    running_ += sign * load.jobs;
    if (load.resident_bytes > 0) ++resident_changes_;
    for (const int rank : ranks) {
      loads_[rank].jobs += sign * load.jobs;
      loads_[rank].slots += sign * load.slots;
      loads_[rank].bytes += sign * load.bytes;
      loads_[rank].short_bytes += sign * load.short_bytes;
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

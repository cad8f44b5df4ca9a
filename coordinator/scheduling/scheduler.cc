#include "coordinator/scheduling/scheduler.h"

#include <algorithm>
#include <tuple>
#include <utility>

#include "absl/strings/str_cat.h"
#include "base/status_macros.h"
#include "coordinator/scheduling/retry_delay.h"

namespace ringattn::coordinator {
namespace {

// A rank would soon have nothing to do.
constexpr absl::Duration kSlotPatience = absl::Milliseconds(100);

absl::Status Stopping() { return absl::UnavailableError("the service is shutting down"); }

bool IsResident(const Job& job) { return job.kind == Job::Kind::kHoldContext; }

}  // namespace

bool Scheduler::Holding::IsOn(int rank) const {
  return !(in_ring && epoch->ended.stop_requested()) && !epoch->DepartureOf(rank).stop_requested();
}

bool Scheduler::Holding::IsRunning() const {
  return claim && !resident && std::ranges::all_of(ranks, std::bind_front(&Holding::IsOn, this));
}

void Scheduler::SetEpoch(std::shared_ptr<const Epoch> epoch) {
  const absl::MutexLock lock(&mutex_);
  epoch_ = std::move(epoch);
  for (const auto& waiter : waiters_) waiter.item->wake.Signal();
}

void Scheduler::Drain() {
  const absl::MutexLock lock(&mutex_);
  draining_ = true;
  for (const auto& waiter : waiters_) waiter.item->wake.Signal();
}

void Scheduler::WakeCancelled() {
  const absl::MutexLock lock(&mutex_);
  for (const auto& waiter : waiters_) {
    if (!waiter.item->cancelled().ok()) waiter.item->wake.Signal();
  }
}

absl::StatusOr<Lease> Scheduler::Enter(const std::shared_ptr<Requester>& requester) {
  const absl::MutexLock lock(&mutex_);
  if (draining_) return Stopping();
  if (Lease place = calls_.Take(requester, 1, absl::Now())) return place;
  return TryAgainLater(absl::StrCat("the queue is full: the service has ", options_.max_calls,
                                    " calls, which is its limit"));
}

absl::StatusOr<Reservation> Scheduler::Reserve(const Job& job, const CancelCheck& cancelled,
                                               const std::shared_ptr<Requester>& requester) {
  Waiter waiter = {job, cancelled, requester};
  const absl::MutexLock lock(&mutex_);
  waiters_.Push(waiter, waiter.flow(), 1);
  absl::StatusOr<Reservation> reservation = WaitForRoom(waiter);
  // One that overtakes has not had its turn, so it does not move the others'.
  if (reservation.ok() && Next() == &waiter) waiters_.Serve(waiter);
  waiters_.Erase(waiter);
  WakeNext();
  return reservation;
}

absl::StatusOr<Reservation> Scheduler::WaitForRoom(Waiter& waiter) {
  const Job& job = waiter.job;
  absl::Time last_up = absl::Now();
  absl::Status refusal;  // By an epoch that lacks ranks, which may be back soon.
  while (true) {
    RETURN_IF_ERROR(waiter.cancelled());
    if (epoch_ != nullptr &&
        (epoch_ != waiter.epoch || resident_changes_ != waiter.resident_changes)) {
      refusal = PlaceOnEpoch(waiter);
      if (waiter.epoch->whole || job.execution.cp_size() > 0) RETURN_IF_ERROR(refusal);
      if (!waiter.placement) WakeNext();
      continue;
    }
    const bool up = epoch_ != nullptr && refusal.ok();
    if (up) last_up = absl::Now();
    if (epoch_ == nullptr || !waiter.placement) {
      if (draining_) return Stopping();
      if (job.execution.cp_size() == 0 && absl::Now() - last_up > options_.outage) {
        return refusal.ok() ? absl::UnavailableError("no rank is up") : refusal;
      }
    } else if (Next() == &waiter || job.short_calls || FirstWithoutSlot() == &waiter) {
      const std::vector<int> ranks = FindRoom(waiter, /*needs_slot=*/!job.short_calls);
      if (!ranks.empty()) return Hold(waiter, ranks);
    }
    waiter.wake.WaitWithTimeout(&mutex_, CancelPollPeriod(waiters_.size()));
    if (up) last_up = absl::Now();
  }
}

absl::Status Scheduler::PlaceOnEpoch(Waiter& waiter) {
  const Job& job = waiter.job;
  const std::shared_ptr<const Epoch> epoch = epoch_;
  waiter.resident_changes = resident_changes_;
  Epoch room = *epoch;
  bool shared = false;
  for (const auto& [rank, load] : Loads()) {
    room.budgets[rank] = Budget(job, rank, load);
    shared |= load.resident_bytes > 0;
  }
  mutex_.Unlock();  // Placing plans the job, which can take a while.
  absl::StatusOr<std::optional<Placement>> placement = Place(job, room, shared);
  mutex_.Lock();
  absl::Status refusal = placement.status();
  waiter.epoch = epoch;
  waiter.placement = std::move(placement).value_or(std::nullopt);
  // A context is better off on the next epoch's ranks.
  if (epoch->retiring && waiter.placement &&
      (IsResident(job) || job.UsesRing(waiter.placement->ranks))) {
    waiter.placement.reset();
  }
  return refusal;
}

std::map<int, Scheduler::Load> Scheduler::Loads() const {
  std::map<int, Load> loads;
  for (const auto& [rank, budget] : epoch_->budgets) loads[rank] = {};
  for (const Holding& holding : holdings_) {
    for (const int rank : holding.ranks) {
      const auto found = loads.find(rank);
      if (found == loads.end() || !holding.IsOn(rank)) continue;
      Load& load = found->second;
      load.jobs += holding.claim && !holding.resident;
      if (holding.slot) load.slots.Add(holding.flow);
      if (holding.memory) load.bytes += holding.bytes;
      if (holding.memory && holding.overtaking) load.overtaking_bytes += holding.bytes;
      if (holding.claim && holding.resident) load.resident_bytes += holding.bytes;
    }
  }
  return loads;
}

// Residents leave an eighth of each rank for jobs, or a full context could not be used.
int64_t Scheduler::Budget(const Job& job, int rank, const Load& load) const {
  const int64_t whole = epoch_->budgets.at(rank);
  return whole - (IsResident(job) ? whole / 8 : 0) - load.resident_bytes;
}

Scheduler::Waiter* Scheduler::Next() const {
  for (const auto& waiter : waiters_) {
    if (waiter.item->placement && waiter.item->epoch == epoch_) return waiter.item;
  }
  return nullptr;
}

Scheduler::Waiter* Scheduler::FirstWithoutSlot() const {
  const std::map<int, Load> loads = Loads();
  for (const auto& waiter : waiters_) {
    const Job& job = waiter.item->job;
    if (!waiter.item->placement || waiter.item->epoch != epoch_ || job.short_calls) continue;
    for (const auto& [rank, load] : loads) {
      const bool usable = job.cp_group.empty() || std::ranges::count(job.cp_group, rank) > 0;
      if (usable && !load.slots.Has(waiter.flow)) return waiter.item;
    }
  }
  return nullptr;
}

void Scheduler::WakeNext() {
  const Waiter* next = Next();
  if (next == nullptr) return;
  const Waiter* without_slot = FirstWithoutSlot();
  for (const auto& waiter : waiters_) {
    if (waiter.item == next || waiter.item == without_slot || waiter.item->job.short_calls) {
      waiter.item->wake.Signal();
    }
  }
}

std::vector<int> Scheduler::FindRoom(const Waiter& waiter, bool needs_slot) const {
  const Job& job = waiter.job;
  std::vector<int> ranks = job.cp_group;
  if (ranks.empty()) {
    for (const auto& [rank, budget] : epoch_->budgets) ranks.push_back(rank);
  }
  const std::map<int, Load> loads = Loads();
  const int64_t overtaken = Next() == &waiter ? 0 : Next()->placement->bytes;
  const int64_t bytes = waiter.placement->bytes;
  std::erase_if(ranks, [&](int rank) {
    const Load& load = loads.at(rank);
    return (needs_slot && !load.slots.HasRoom(waiter.flow(), options_.slots_per_rank)) ||
           bytes > Budget(job, rank, load) ||
           std::max(load.bytes, load.resident_bytes + load.overtaking_bytes + overtaken) + bytes >
               epoch_->budgets.at(rank);
  });
  if (std::ssize(ranks) < waiter.placement->ranks) return {};
  if (!job.cp_group.empty()) return ranks;
  std::ranges::stable_sort(ranks, {}, [&](int rank) {
    const size_t prefixes = job.followers ? job.followers->taken_ranks.count(rank) : 0;
    return std::tuple(loads.at(rank).jobs, prefixes, loads.at(rank).bytes);
  });
  return ChooseMembers(ranks, waiter.placement->ranks, epoch_->hosts);
}

Reservation Scheduler::Hold(const Waiter& waiter, const std::vector<int>& ranks) {
  const Job& job = waiter.job;
  const bool overtaking = job.short_calls || (Next() != &waiter && !IsResident(job));
  const auto holding =
      holdings_.insert(holdings_.end(), {.epoch = epoch_,
                                         .ranks = ranks,
                                         .requester = waiter.requester,
                                         .flow = waiter.flow(),
                                         .bytes = waiter.placement->bytes,
                                         .in_ring = job.UsesRing(waiter.placement->ranks),
                                         .resident = IsResident(job),
                                         .overtaking = overtaking,
                                         .slot = !job.short_calls});
  if (holding->resident) ++resident_changes_;
  const Lease entry = MakeLease(mutex_, [this, holding] { holdings_.erase(holding); });
  const auto lease = [&](bool Holding::*held) {
    return MakeLease(mutex_, [this, holding, held, entry] {
      (*holding).*held = false;
      if (holding->resident) ++resident_changes_;
      WakeNext();
    });
  };
  return {epoch_,
          ranks,
          waiter.placement,
          lease(&Holding::claim),
          lease(&Holding::memory),
          job.short_calls ? nullptr : lease(&Holding::slot)};
}

void Scheduler::Tick(absl::Time now) {
  const absl::MutexLock lock(&mutex_);
  if (Next() == nullptr) return;
  for (Holding& holding : holdings_) {
    if (!holding.claim || holding.resident) continue;
    const absl::Duration stalled = holding.requester->StalledFor(now);
    if (stalled >= kSlotPatience && std::exchange(holding.slot, false)) WakeNext();
    if (stalled < kPatience || !WaitsForMemory(holding)) continue;
    holding.requester->Evict(absl::UnavailableError(
        absl::StrCat("the client neither sent nor read for ", absl::ToInt64Seconds(stalled),
                     " s, while another client's job waited for the call's memory")));
  }
}

// Whether another client's job is held up for lack of memory on some rank of `holding`.
bool Scheduler::WaitsForMemory(const Holding& holding) const {
  const Waiter& next = *Next();
  const std::vector<int>& named = next.job.cp_group;
  const auto is_other = [&](const auto& waiter) {
    return waiter.item->placement && waiter.flow.client != holding.requester->client();
  };
  return (named.empty() || std::ranges::find_first_of(named, holding.ranks) != named.end()) &&
         std::ranges::any_of(waiters_, is_other) && FindRoom(next, /*needs_slot=*/false).empty();
}

bool Scheduler::WouldInterrupt(std::span<const int> leaving, absl::Time now) const {
  const absl::MutexLock lock(&mutex_);
  return std::ranges::any_of(holdings_, [&](const Holding& holding) {
    return holding.IsRunning() &&
           (std::ranges::find_first_of(leaving, holding.ranks) != leaving.end() ||
            (holding.in_ring && holding.requester->StalledFor(now) < kPatience));
  });
}

std::shared_ptr<const Epoch> Scheduler::epoch() const {
  const absl::MutexLock lock(&mutex_);
  return epoch_;
}

Scheduler::Counts Scheduler::counts() const {
  const absl::MutexLock lock(&mutex_);
  return {static_cast<int>(calls_.used()), static_cast<int>(waiters_.size()),
          static_cast<int>(std::ranges::count_if(holdings_, &Holding::IsRunning))};
}

}  // namespace ringattn::coordinator

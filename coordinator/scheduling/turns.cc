#include "coordinator/scheduling/turns.h"

#include <memory>
#include <utility>

namespace ringattn::coordinator {

absl::StatusOr<Lease> Turns::Take(Lane lane, std::span<const int> ranks, const Flow& flow,
                                  const CancelCheck& cancelled) {
  const auto turn = std::make_shared<Turn>();
  turn->cancelled = &cancelled;
  turn->ranks.assign(ranks.begin(), ranks.end());
  const absl::MutexLock lock(&mutex_);
  FairQueue<Turn>& queue = lanes_[lane];
  queue.Push(*turn, flow, 1);
  Grant(lane);
  absl::Status status = cancelled();
  while (status.ok() && !turn->granted) {
    turn->wake.WaitWithTimeout(&mutex_, CancelPollPeriod(queue.size()));
    status = cancelled();
  }
  const auto end = [this, lane, &queue, turn] {
    queue.Erase(*turn);
    Grant(lane);
  };
  if (status.ok()) return MakeLease(mutex_, end);
  end();
  return status;
}

// A turn is granted once its ranks have room beside the earlier turns that hold or want them.
void Turns::Grant(Lane lane) {
  const int at_once = lane == Lane::kRing ? 1 : kAtOnce;
  FairQueue<Turn>& queue = lanes_[lane];
  std::map<int, Places> spoken_for;
  for (const auto& entry : queue) {
    Turn& turn = *entry.item;
    bool free = true;
    for (const int rank : turn.ranks) {
      Places& places = spoken_for[rank];
      free &= places.HasRoom(entry.flow, at_once);
      if (!places.IsFull(at_once)) places.Add(entry.flow);
    }
    if (!free || std::exchange(turn.granted, true)) continue;
    queue.Serve(turn);
    turn.wake.Signal();
  }
}

void Turns::WakeCancelled() {
  const absl::MutexLock lock(&mutex_);
  for (const auto& [lane, queue] : lanes_) {
    for (const auto& entry : queue) {
      Turn& turn = *entry.item;
      if (!turn.granted && !(*turn.cancelled)().ok()) turn.wake.Signal();
    }
  }
}

}  // namespace ringattn::coordinator

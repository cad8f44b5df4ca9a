#include "worker/epoch.h"

#include <algorithm>
#include <utility>

#include "absl/strings/str_cat.h"
#include "base/status_macros.h"
#include "daemon/process.h"
#include "daemon/wire.h"
#include "worker/bench/bench.h"
#include "worker/watchdog.h"

namespace ringattn::worker {
namespace {

// After this many in a row the worker gives way, so that the others can connect without it.
constexpr int kMaxFailedConnections = 5;

}  // namespace

Epoch::Epoch(Rank& rank, CoordinatorLink& link, TaskStreams& tasks, const internal::FormEpoch& form)
    : rank_(rank),
      link_(link),
      tasks_(tasks),
      id_(form.epoch()),
      members_(form.members().begin(), form.members().end()),
      connector_([this, form] { Connect(form); }) {}

Epoch::~Epoch() {
  const AbortWatchdog watchdog(rank_.options.abort_timeout);
  stop_.request_stop();
  {
    const absl::MutexLock lock(&mutex_);
    ended_ = true;
    if (transport_ != nullptr) transport_->Abort();
  }
  connector_.join();
  tasks_.RecallRing();
  const absl::Status status = rank_.thread.Run([this] {
    const absl::MutexLock lock(&mutex_);
    transport_.reset();
    return rank_.device->Synchronize();
  });
  if (!status.ok()) {
    daemon::Exit(absl::InternalError(absl::StrCat("the device has failed: ", status.message())));
  }
}

internal::Transport* Epoch::transport() {
  const absl::MutexLock lock(&mutex_);
  return transport_.get();
}

void Epoch::Connect(const internal::FormEpoch& form) {
  const Options& options = rank_.options;
  internal::WorkerMessage message;
  internal::Formed& formed = *message.mutable_formed();
  formed.set_epoch(id_);
  const absl::Status status = rank_.thread.Run([&]() -> absl::Status {
    const internal::TransportOptions connecting = {
        .kind = options.transport,
        .rank = static_cast<int>(std::ranges::find(members_, options.rank) - members_.begin()),
        .size = static_cast<int>(members_.size()),
        .rendezvous = [this](std::string own) { return Rendezvous(std::move(own)); },
        .address = options.address.empty() ? form.address() : options.address,
        .stop = stop_.get_token()};
    // Tasks from earlier epochs may hold memory, which the coordinator counts for itself.
    const int64_t task_bytes = rank_.device->allocated_bytes() - tasks_.resting_bytes();
    ASSIGN_OR_RETURN(auto connected, internal::Connect(*rank_.device, connecting));
    formed.set_transport(std::string(Name(connected->kind())));
    formed.set_free_bytes(rank_.device->memory_budget() - rank_.device->allocated_bytes() +
                          task_bytes);
    formed.set_inbox_bytes(connected->fixed_inbox_bytes());
    {
      const absl::MutexLock lock(&mutex_);
      transport_ = std::move(connected);
      if (ended_) transport_->Abort();
    }
    if (form.hosts().empty()) return absl::OkStatus();
    const std::vector<std::string> hosts(form.hosts().begin(), form.hosts().end());
    ASSIGN_OR_RETURN(const auto hardware, MeasureRates(*rank_.device, *transport(), hosts));
    *formed.mutable_rates() = daemon::ToProto(hardware);
    return absl::OkStatus();
  });
  if (stop_.stop_requested()) return;
  // No later epoch would fare better with a transport that this device or this build lacks.
  if (absl::IsInvalidArgument(status) || absl::IsUnimplemented(status)) daemon::Exit(status);
  rank_.failed_connections = status.ok() ? 0 : rank_.failed_connections + 1;
  if (rank_.failed_connections == kMaxFailedConnections) daemon::Exit(status);
  if (absl::IsResourceExhausted(status)) tasks_.CancelAll();  // Makes room for the next try.
  if (status.ok()) {
    tasks_.LendRing(ring_.emplace(id_, *transport(), members_));
  } else {
    *formed.mutable_failure() = daemon::ToProto(status);
  }
  link_.Send(message);
}

absl::StatusOr<std::vector<std::string>> Epoch::Rendezvous(std::string own) {
  internal::WorkerMessage message;
  message.mutable_offer()->set_epoch(id_);
  message.mutable_offer()->set_value(std::move(own));
  link_.Send(message);
  const absl::MutexLock lock(&mutex_, absl::Condition(this, &Epoch::HasNews));
  if (!offers_) return absl::AbortedError("the epoch ended");
  return *std::exchange(offers_, std::nullopt);
}

void Epoch::Deliver(const internal::Offers& offers) {
  const absl::MutexLock lock(&mutex_);
  offers_.emplace(offers.values().begin(), offers.values().end());
}

}  // namespace ringattn::worker

#include "worker/epoch.h"

#include <algorithm>
#include <utility>

#include "absl/strings/str_cat.h"
#include "base/status_macros.h"
#include "daemon/process.h"
#include "daemon/wire.h"
#include "ringattn/transports/links.h"
#include "worker/bench/bench.h"
#include "worker/topology.h"
#include "worker/watchdog.h"

namespace ringattn::worker {
namespace {

// A worker that fails so often with no peer is broken, and only a new process can mend it.
constexpr int kMaxFailedConnections = 5;

absl::Status CutOff() { return absl::UnavailableError("some ranks cannot reach each other"); }

void ListWarnings(TransportKind asked, const internal::Transport& transport, const Peers& peers,
                  int64_t shortfall, internal::Formed& formed) {
  std::vector<PeerLink> links;
  for (int peer = 0; peer < transport.size(); ++peer) {
    if (peer == transport.rank()) continue;
    links.push_back({peers.host(peer) == peers.host(transport.rank()), KindTo(transport, peer)});
  }
  for (const std::string& warning : LinkWarnings(asked, DescribeFabric(), links)) {
    formed.add_warnings(warning);
  }
  if (shortfall == 0) return;
  formed.add_warnings(
      "jobs get less than the memory budget, because NCCL or another program holds the rest. "
      "nvidia-smi shows which.");
}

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
    absl::Status idle = rank_.device->Synchronize();
    ring_.reset();
    return idle;
  });
  if (!status.ok()) {
    daemon::Exit(absl::InternalError(absl::StrCat("the device has failed: ", status.message())));
  }
}

internal::Transport* Epoch::transport() {
  const absl::MutexLock lock(&mutex_);
  return transport_.get();
}

absl::Status Epoch::OpenTransport(const internal::FormEpoch& form, internal::Formed& formed) {
  const Options& options = rank_.options;
  kernels::Device& device = *rank_.device;
  const internal::TransportOptions connecting = {
      .kind = options.transport,
      .rank = static_cast<int>(std::ranges::find(members_, options.rank) - members_.begin()),
      .size = static_cast<int>(members_.size()),
      .rendezvous = [this](std::string own) { return Rendezvous(std::move(own)); },
      .address = options.address.empty() ? form.address() : options.address,
      .stop = stop_.get_token(),
      .connect_timeout = absl::ToChronoMilliseconds(absl::Seconds(form.connect_seconds()))};
  ASSIGN_OR_RETURN(Peers met, Peers::Meet(connecting));
  const Peers& peers = peers_.emplace(std::move(met));
  for (const int peer : peers.FindUnreachable()) formed.add_unreachable(members_[peer]);
  ASSIGN_OR_RETURN(const std::vector<std::string> outcomes,
                   Rendezvous(formed.unreachable().empty() ? "" : "cut off"));
  if (!std::ranges::all_of(outcomes, &std::string::empty)) return CutOff();

  // Tasks from earlier epochs may hold memory, which the coordinator counts for itself.
  const int64_t task_bytes = device.allocated_bytes() - tasks_.resting_bytes();
  ASSIGN_OR_RETURN(auto connected, internal::Connect(device, connecting));
  const int64_t free_bytes = device.memory_budget() - device.allocated_bytes() + task_bytes;
  formed.set_transport(std::string(Name(connected->kind())));
  formed.set_inbox_bytes(connected->fixed_inbox_bytes());
  {
    const absl::MutexLock lock(&mutex_);
    transport_ = std::move(connected);
    if (ended_) transport_->Abort();
  }
  if (!form.hosts().empty()) {
    const std::vector<std::string> hosts(form.hosts().begin(), form.hosts().end());
    ASSIGN_OR_RETURN(const auto hardware, MeasureRates(device, *transport(), hosts));
    *formed.mutable_rates() = daemon::ToProto(hardware);
  }
  ASSIGN_OR_RETURN(const int64_t shortfall, MeasureShortfall(device));
  formed.set_free_bytes(free_bytes - shortfall);
  ListWarnings(options.transport, *transport(), peers, shortfall, formed);
  if (const auto warning = CudnnWarning(device)) formed.add_warnings(*warning);
  return absl::OkStatus();
}

void Epoch::Connect(const internal::FormEpoch& form) {
  internal::WorkerMessage message;
  internal::Formed& formed = *message.mutable_formed();
  formed.set_epoch(id_);
  const absl::Status status = rank_.thread.Run([&] { return OpenTransport(form, formed); });
  if (stop_.stop_requested()) return;
  // No later epoch would fare better with a transport that this device or this build lacks.
  if (absl::IsInvalidArgument(status) || absl::IsUnimplemented(status)) daemon::Exit(status);
  rank_.failed_connections = status.ok() || members_.size() > 1 ? 0 : rank_.failed_connections + 1;
  if (rank_.failed_connections == kMaxFailedConnections) daemon::Exit(status);
  if (absl::IsResourceExhausted(status)) tasks_.CancelAll();  // Makes room for the next try.
  if (status.ok()) {
    tasks_.LendRing(ring_.emplace(id_, *transport(), members_));
  } else {
    *formed.mutable_failure() = daemon::ToProto(status);
  }
  link_.Send(message);
  if (status.ok() && peers_) peers_->Watch(std::bind_front(&Epoch::ReportCutOff, this));
}

void Epoch::ReportCutOff(const std::vector<int>& peers) {
  internal::WorkerMessage message;
  internal::Formed& formed = *message.mutable_formed();
  formed.set_epoch(id_);
  *formed.mutable_failure() = daemon::ToProto(CutOff());
  for (const int peer : peers) formed.add_unreachable(members_[peer]);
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

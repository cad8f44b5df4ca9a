#include "coordinator/cluster/membership.h"

#include <algorithm>
#include <random>
#include <utility>
#include <vector>

#include "absl/strings/str_cat.h"
#include "base/status_macros.h"
#include "coordinator/requests/request_limits.h"
#include "coordinator/scheduling/precision.h"
#include "daemon/log.h"
#include "daemon/process.h"
#include "daemon/wire.h"
#include "google/protobuf/util/message_differencer.h"

namespace ringattn::coordinator {
namespace {

using daemon::Log;

constexpr absl::Duration kRetryDelay = absl::Milliseconds(500);

DeviceKind DeviceOf(const internal::Hello& hello) {
  return hello.rank().device() == "cpu" ? DeviceKind::kCpu : DeviceKind::kCuda;
}

// Workspace figures may differ between devices, and between hosts a folder's name, with the
// revision that its path tells.
bool SameModel(const v1::Model& a, v1::Model b) {
  b.set_name(a.name());
  b.set_revision(a.revision());
  return google::protobuf::util::MessageDifferencer::Equals(a, b);
}

}  // namespace

Membership::Membership(const MembershipOptions& options, Scheduler& scheduler)
    : options_(options),
      incarnation_(absl::StrCat(absl::Hex(std::random_device()(), absl::kZeroPad8))),
      scheduler_(scheduler) {}

absl::Status Membership::CheckHello(const internal::Hello& hello) const {
  const int rank = hello.rank().rank();
  const auto differs = [&](const char* what, const std::string& its, const std::string& ours) {
    return absl::FailedPreconditionError(absl::StrCat(
        "rank ", rank, "'s ", what, " is ", Quoted(its), ", but the service's is ", Quoted(ours)));
  };
  if (closed_) return absl::UnavailableError("the coordinator is shutting down");
  if (hello.version() != daemon::kVersion) {
    return differs("version", hello.version(), daemon::kVersion);
  }
  RETURN_IF_ERROR(CheckRange("--rank", rank, 0, options_.ranks - 1));
  if (workers_.contains(rank)) {
    return absl::AlreadyExistsError(absl::StrCat("rank ", rank, " has already joined, as process ",
                                                 workers_.at(rank).description.pid()));
  }
  if (workers_.empty()) return absl::OkStatus();
  if (DeviceOf(hello) != service_->device) {
    return differs("device", hello.rank().device(), std::string(Name(service_->device)));
  }
  if (hello.transport() != asked_transport_) {
    return differs("--transport", hello.transport(), asked_transport_);
  }
  const v1::Model& model =
      service_->model ? service_->model->description() : v1::Model::default_instance();
  if (!SameModel(model, hello.model().description())) {
    return absl::FailedPreconditionError(absl::StrCat(
        "rank ", rank, "'s model ", Quoted(hello.model().description().name()),
        " differs from the service's ", Quoted(model.name()),
        ": every worker needs the same --model, --dtype and --max-tokens, and the same files"));
  }
  return absl::OkStatus();
}

absl::Status Membership::Join(const internal::Hello& hello, const std::string& address,
                              WorkerLink& link, absl::Time now) {
  const absl::MutexLock lock(&mutex_);
  RETURN_IF_ERROR(CheckHello(hello));
  if (workers_.empty()) {
    service_ = {DeviceOf(hello), nullptr};
    if (hello.has_model()) service_->model = std::make_shared<internal::ServedModel>(hello.model());
    asked_transport_ = hello.transport();
  }
  if (hello.rejoining()) partial_at_ = std::min(partial_at_, now + options_.regroup);
  const v1::Rank& rank = hello.rank();
  workers_[rank.rank()] = {&link, rank, address, now};
  link.Send({});
  Log("rank ", rank.rank(), " joined from ", rank.host(), " on ", rank.device());
  return absl::OkStatus();
}

void Membership::Receive(int rank, const WorkerLink& link, const internal::WorkerMessage& message,
                         absl::Time now) {
  const absl::MutexLock lock(&mutex_);
  const auto found = workers_.find(rank);
  if (found == workers_.end() || found->second.link != &link) return;
  Worker& worker = found->second;
  worker.last_heard = now;
  if (message.has_heartbeat()) {
    worker.description.set_memory_used_bytes(message.heartbeat().memory_used_bytes());
    worker.leaving = message.heartbeat().leaving();
  }
  if (phase_ != Phase::kForming || !worker.member) return;
  if (message.has_offer() && message.offer().epoch() == epoch_) {
    worker.offer = message.offer().value();
    ShareOffers();
  }
  if (message.has_formed() && message.formed().epoch() == epoch_) {
    OnFormed(rank, message.formed(), now);
  }
}

void Membership::Leave(int rank, const WorkerLink& link) {
  const absl::MutexLock lock(&mutex_);
  const auto found = workers_.find(rank);
  if (found == workers_.end() || found->second.link != &link) return;
  ++history_.disconnected;
  recovering_ = true;
  Remove(rank, "was lost");
}

void Membership::Remove(int rank, const std::string& why) {
  Worker worker = std::move(workers_.extract(rank).mapped());
  worker.link->Close();
  const std::string cause = absl::StrCat("rank ", rank, " ", why);
  if (worker.member && phase_ == Phase::kForming) {
    EndEpoch(cause);
  } else {
    Log(cause);
    // A ring that was computing with this rank will abandon the epoch. Others may finish first.
    if (worker.member && phase_ != Phase::kDown) Retire();
  }
  worker.departure.request_stop();
}

void Membership::Tick(absl::Time now) {
  const absl::MutexLock lock(&mutex_);
  // If this process was itself held up, the workers' silence says nothing about them.
  const bool paused = now - std::exchange(last_tick_, now) > options_.heartbeat_timeout / 2;
  std::vector<int> stalled;
  for (auto& [rank, worker] : workers_) {
    if (paused) worker.last_heard = now;
    if (now - worker.last_heard > options_.heartbeat_timeout) stalled.push_back(rank);
  }
  for (const int rank : stalled) Remove(rank, "stalled");
  history_.stalled += std::ssize(stalled);
  recovering_ |= !stalled.empty();

  std::vector<int> leavers;
  bool changing = false;
  for (const auto& [rank, worker] : workers_) {
    if (worker.leaving) leavers.push_back(rank);
    changing |= worker.leaving || !worker.member;
  }
  if (changing && (phase_ == Phase::kUp || phase_ == Phase::kRetiring)) Retire();
  if (phase_ == Phase::kRetiring && scheduler_.WouldInterrupt(leavers, now) && now < retire_by_) {
    return;
  }
  if (phase_ == Phase::kRetiring || (changing && phase_ == Phase::kForming)) {
    EndEpoch("the membership is changing");
  }
  for (const int rank : leavers) Remove(rank, "left");

  const bool enough = std::ssize(workers_) == options_.ranks || was_up_ || now >= partial_at_;
  if (phase_ == Phase::kDown && !workers_.empty() && enough && now >= retry_at_) BeginEpoch();
}

void Membership::MoveTo(Phase phase) {
  // An epoch goes through its phases in order, and may end in any.
  if (phase != Phase::kDown && static_cast<int>(phase) != static_cast<int>(phase_) + 1) {
    daemon::Exit(absl::InternalError("an epoch skipped a phase"));
  }
  phase_ = phase;
  if (phase == Phase::kDown) scheduler_.SetEpoch(nullptr);
}

// The ranks that will stay go on taking jobs that need no transport.
void Membership::Retire() {
  if (phase_ == Phase::kUp) {
    MoveTo(Phase::kRetiring);
    retire_by_ = last_tick_ + options_.grace;
  }
  const std::shared_ptr<const Epoch> before = scheduler_.epoch();
  if (before == nullptr) return;
  auto rest = std::make_shared<Epoch>(*before);
  const size_t gone = std::erase_if(rest->budgets, [&](const auto& budget) {
    return !workers_.contains(budget.first) || workers_.at(budget.first).leaving;
  });
  if (std::exchange(rest->retiring, true) && gone == 0) return;
  rest->whole &= gone == 0;
  scheduler_.SetEpoch(rest->budgets.empty() ? nullptr : rest);
}

void Membership::EndEpoch(const std::string& cause) {
  Log("epoch ", epoch_, " ends: ", cause);
  MoveTo(Phase::kDown);
  epoch_end_.request_stop();
}

void Membership::BeginEpoch() {
  MoveTo(Phase::kForming);
  epoch_ = absl::StrCat(incarnation_, ".", ++epochs_);
  epoch_end_ = {};
  internal::CoordinatorMessage message;
  message.mutable_form()->set_epoch(epoch_);
  for (const auto& [rank, worker] : workers_) {
    message.mutable_form()->add_members(rank);
    if (workers_.size() > measured_ranks_) {
      message.mutable_form()->add_hosts(worker.description.host());
    }
  }
  for (auto& [rank, worker] : workers_) {
    worker.member = true;
    worker.offer.reset();
    worker.formed.reset();
    message.mutable_form()->set_address(worker.address);
    worker.link->Send(message);
  }
}

void Membership::ShareOffers() {
  internal::CoordinatorMessage message;
  message.mutable_offers()->set_epoch(epoch_);
  for (const auto& [rank, worker] : workers_) {
    if (worker.member && !worker.offer) return;
    if (worker.member) message.mutable_offers()->add_values(*worker.offer);
  }
  for (auto& [rank, worker] : workers_) {
    worker.offer.reset();
    if (worker.member) worker.link->Send(message);
  }
}

void Membership::OnFormed(int rank, const internal::Formed& formed, absl::Time now) {
  if (formed.has_failure()) {
    EndEpoch(absl::StrCat("rank ", rank, " could not connect: ", formed.failure().message()));
    retry_at_ = now + kRetryDelay;
    return;
  }
  workers_.at(rank).formed = formed;
  // The last heartbeat may have counted what connecting and measuring took for a moment. The next
  // will add what tasks from earlier epochs hold.
  v1::Rank& description = workers_.at(rank).description;
  description.set_memory_used_bytes(description.memory_budget_bytes() - formed.free_bytes());
  Epoch epoch = {epoch_, formed.transport(), service_->device, {}, epoch_end_.get_token()};
  epoch.inbox_bytes = formed.inbox_bytes();
  std::vector<internal::Hardware> measured;
  for (const auto& [member, worker] : workers_) {
    if (!worker.member) continue;
    if (!worker.formed) return;
    epoch.budgets[member] = worker.formed->free_bytes();
    epoch.departures[member] = worker.departure.get_token();
    epoch.hosts[member] = worker.description.host();
    epoch.best_kernels[member] = BestKernel(worker.description);
    epoch.inbox_bytes = std::min(epoch.inbox_bytes, worker.formed->inbox_bytes());
    if (worker.formed->has_rates()) measured.push_back(daemon::FromProto(worker.formed->rates()));
  }
  if (!measured.empty()) {
    hardware_ = Combine(measured, epoch.hosts);
    measured_ranks_ = measured.size();
  }
  epoch.hardware = hardware_;
  epoch.whole = std::ssize(epoch.budgets) == options_.ranks;
  MoveTo(Phase::kUp);
  was_up_ = true;
  history_.recoveries += std::exchange(recovering_, false);
  transport_ = epoch.transport;
  Log("epoch ", epoch_, " is up: ", epoch.budgets.size(), " of ", options_.ranks, " ranks over ",
      transport_);
  scheduler_.SetEpoch(std::make_shared<Epoch>(std::move(epoch)));
}

void Membership::Abandon(const std::string& epoch, const std::string& cause) {
  const absl::MutexLock lock(&mutex_);
  if (epoch != epoch_ || phase_ == Phase::kDown) return;
  recovering_ = true;
  EndEpoch(cause);
}

void Membership::Tell(int rank, const internal::CoordinatorMessage& message) {
  const absl::MutexLock lock(&mutex_);
  if (workers_.contains(rank)) workers_.at(rank).link->Send(message);
}

void Membership::OpenStream(int rank, const std::string& stream) {
  internal::CoordinatorMessage message;
  message.mutable_open()->set_stream(stream);
  Tell(rank, message);
}

void Membership::StopTask(int rank, const std::string& job) {
  internal::CoordinatorMessage message;
  message.set_stop_task(job);
  Tell(rank, message);
}

void Membership::Close() {
  const absl::MutexLock lock(&mutex_);
  closed_ = true;
  if (phase_ != Phase::kDown) EndEpoch("the coordinator is shutting down");
  for (auto& [rank, worker] : std::exchange(workers_, {})) {
    worker.link->Close();
    worker.departure.request_stop();
  }
}

bool Membership::ready() const {
  const absl::MutexLock lock(&mutex_);
  return was_up_ && !workers_.empty();
}

v1::ServiceStatus Membership::Describe() const {
  v1::ServiceStatus status;
  status.set_ready(ready());
  const absl::MutexLock lock(&mutex_);
  for (const auto& [rank, worker] : workers_) *status.add_ranks() = worker.description;
  status.set_expected_ranks(options_.ranks);
  status.set_transport(transport_);
  if (service_ && service_->model) {
    status.set_model(service_->model->description().name());
    status.set_model_fingerprint(service_->model->description().fingerprint());
    status.set_model_revision(service_->model->description().revision());
  }
  status.set_version(daemon::kVersion);
  const Scheduler::Counts counts = scheduler_.counts();
  status.set_queued_jobs(counts.queued);
  status.set_running_jobs(counts.running);
  status.set_epoch(epoch_);
  return status;
}

Membership::History Membership::history() const {
  const absl::MutexLock lock(&mutex_);
  return history_;
}

std::string Membership::AddressOf(int rank) const {
  const absl::MutexLock lock(&mutex_);
  return workers_.contains(rank) ? workers_.at(rank).address : "127.0.0.1";
}

DeviceKind Membership::device() const {
  const absl::MutexLock lock(&mutex_);
  return service_ ? service_->device : DeviceKind::kCpu;
}

absl::StatusOr<std::shared_ptr<const internal::ServedModel>> Membership::model() const {
  const absl::MutexLock lock(&mutex_);
  if (!service_) return absl::UnavailableError("no rank has joined yet");
  if (!service_->model) {
    return absl::FailedPreconditionError("the service has no model: start it with --model");
  }
  return service_->model;
}

}  // namespace ringattn::coordinator

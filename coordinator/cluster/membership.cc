#include "coordinator/cluster/membership.h"

#include <algorithm>
#include <random>
#include <utility>
#include <vector>

#include "absl/strings/str_cat.h"
#include "base/status_macros.h"
#include "coordinator/cluster/faults.h"
#include "coordinator/requests/request_limits.h"
#include "coordinator/scheduling/cost.h"
#include "coordinator/scheduling/precision.h"
#include "daemon/log.h"
#include "daemon/process.h"
#include "daemon/wire.h"

namespace ringattn::coordinator {
namespace {

using daemon::Log;

constexpr absl::Duration kRetryDelay = absl::Milliseconds(500);
// After one rank fails to connect, for the others to report, or for a dead one to be noticed.
constexpr absl::Duration kReportDelay = absl::Seconds(1);

DeviceKind DeviceOf(const internal::Hello& hello) {
  return hello.rank().device() == "cpu" ? DeviceKind::kCpu : DeviceKind::kCuda;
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
  if (DeviceOf(hello) != device_) {
    return differs("device", hello.rank().device(), std::string(Name(*device_)));
  }
  if (hello.transport() != asked_transport_) {
    return differs("--transport", hello.transport(), asked_transport_);
  }
  return absl::OkStatus();
}

absl::Status Membership::Join(const internal::Hello& hello, const std::string& address,
                              WorkerLink& link, absl::Time now) {
  const absl::MutexLock lock(&mutex_);
  RETURN_IF_ERROR(CheckHello(hello));
  if (workers_.empty()) {
    device_ = DeviceOf(hello);
    asked_transport_ = hello.transport();
  }
  if (hello.rejoining()) partial_at_ = std::min(partial_at_, now + options_.regroup);
  const v1::Rank& rank = hello.rank();
  workers_[rank.rank()] = {
      &link, rank, address, now, {hello.warnings().begin(), hello.warnings().end()}};
  roster_.Add(hello);
  link.Send({});
  Log("rank ", rank.rank(), " joined from ", rank.host(), " on ", rank.device(),
      roster_.Admits(rank.rank()) ? "" : ", with another model than the service's");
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
  if (phase_ == Phase::kUp && message.formed().epoch() == epoch_) {
    // A peer that is silent here too is left to the heartbeats, which cost other jobs less.
    const auto is_alive = [&](int peer) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_) {
      return workers_.contains(peer) && now - workers_.at(peer).last_heard <= kReportDelay;
    };
    if (std::ranges::none_of(message.formed().unreachable(), is_alive)) return;
    recovering_ = true;
    EndEpoch(absl::StrCat("rank ", rank, " can no longer reach some of its peers"));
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
  roster_.Remove(rank);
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

void Membership::RemoveStalled(absl::Time now) {
  // If this process was itself held up, the workers' silence says nothing about them.
  const absl::Duration gap = now - std::exchange(last_tick_, now);
  const bool paused = gap > options_.heartbeat_timeout / 2;
  if (paused) form_by_ += gap;
  std::vector<int> stalled;
  for (auto& [rank, worker] : workers_) {
    if (paused) worker.last_heard = now;
    if (now - worker.last_heard > options_.heartbeat_timeout) stalled.push_back(rank);
  }
  for (const int rank : stalled) Remove(rank, "stalled");
  history_.stalled += std::ssize(stalled);
  recovering_ |= !stalled.empty();
}

void Membership::Tick(absl::Time now) {
  const absl::MutexLock lock(&mutex_);
  RemoveStalled(now);
  if (phase_ == Phase::kForming && now >= form_by_) JudgeFailure(now);
  if (roster_.ChooseModel()) Log("the service turns to the model that most workers have");
  roster_.StartTrial(phase_ == Phase::kUp, now);

  std::vector<int> leavers;
  std::vector<int> outgoing;
  bool changing = false;
  bool anyone = false;
  for (const auto& [rank, worker] : workers_) {
    const bool wanted = roster_.Admits(rank) && !worker.leaving;
    if (worker.leaving) leavers.push_back(rank);
    if (worker.member && !wanted) outgoing.push_back(rank);
    changing |= worker.member != wanted;
    anyone |= wanted;
  }
  if (changing && (phase_ == Phase::kUp || phase_ == Phase::kRetiring)) Retire();
  if (phase_ == Phase::kRetiring && scheduler_.WouldInterrupt(outgoing, now) && now < retire_by_) {
    return;
  }
  if (phase_ == Phase::kRetiring || (changing && phase_ == Phase::kForming)) {
    EndEpoch("the membership is changing");
  }
  for (const int rank : leavers) Remove(rank, "left");

  const bool enough = std::ssize(workers_) == options_.ranks || was_up_ || now >= partial_at_;
  if (phase_ == Phase::kDown && anyone && enough && now >= retry_at_) BeginEpoch(now);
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
    return !workers_.contains(budget.first) || workers_.at(budget.first).leaving ||
           !roster_.Admits(budget.first);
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

void Membership::BeginEpoch(absl::Time now) {
  MoveTo(Phase::kForming);
  epoch_ = absl::StrCat(incarnation_, ".", ++epochs_);
  epoch_end_ = {};
  forming_since_ = now;
  form_by_ = now + options_.connect_timeout;
  internal::CoordinatorMessage message;
  internal::FormEpoch& form = *message.mutable_form();
  form.set_epoch(epoch_);
  form.set_connect_seconds(absl::ToDoubleSeconds(options_.connect_timeout));
  for (const auto& [rank, worker] : workers_) {
    if (!roster_.Admits(rank)) continue;
    form.add_members(rank);
    form.add_hosts(worker.description.host());
  }
  if (std::cmp_less_equal(form.members_size(), measured_ranks_)) form.clear_hosts();
  for (auto& [rank, worker] : workers_) {
    const bool was_member = std::exchange(worker.member, roster_.Admits(rank));
    worker.offer.reset();
    worker.formed.reset();
    form.set_address(worker.address);
    // One that is no longer a member must let go of its last transport, and of its tasks.
    if (worker.member || was_member) worker.link->Send(message);
    if (!worker.member) std::exchange(worker.departure, {}).request_stop();
  }
}

void Membership::JudgeFailure(absl::Time now) {
  const bool awaited =
      std::ranges::any_of(workers_, [](const auto& one) { return one.second.offer.has_value(); });
  std::vector<ConnectReport> reports;
  for (const auto& [rank, worker] : workers_) {
    if (!worker.member) continue;
    const internal::Formed formed = worker.formed.value_or(internal::Formed());
    reports.push_back({.rank = rank,
                       .host = worker.description.host(),
                       .on_trial = roster_.OnTrial(rank),
                       .late = awaited && !worker.offer,
                       .failure = formed.failure().message(),
                       .unreachable = {formed.unreachable().begin(), formed.unreachable().end()}});
  }
  EndEpoch("its ranks could not all connect");
  for (const auto& [rank, reason] : FindFaults(reports)) {
    Log("rank ", rank, " is kept out, because ", reason);
    roster_.KeepOut(rank, reason, now - forming_since_, now);
  }
  retry_at_ = now + kRetryDelay;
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
  workers_.at(rank).formed = formed;
  if (formed.has_failure()) {
    form_by_ = std::min(form_by_, now + kReportDelay);
    return;
  }
  // The last heartbeat may have counted what connecting and measuring took for a moment. The next
  // will add what tasks from earlier epochs hold.
  v1::Rank& description = workers_.at(rank).description;
  description.set_memory_used_bytes(description.memory_budget_bytes() - formed.free_bytes());
  Epoch epoch = {epoch_, formed.transport(), *device_, {}, epoch_end_.get_token()};
  epoch.inbox_bytes = formed.inbox_bytes();
  std::vector<int> members;
  std::vector<internal::Hardware> measured;
  for (const auto& [member, worker] : workers_) {
    if (!worker.member) continue;
    if (!worker.formed || worker.formed->has_failure()) return;
    members.push_back(member);
    epoch.budgets[member] = worker.formed->free_bytes();
    epoch.departures[member] = worker.departure.get_token();
    epoch.hosts[member] = worker.description.host();
    epoch.best_kernels[member] = BestKernel(worker.description);
    epoch.copy_seconds = std::max(epoch.copy_seconds, CopySeconds(worker.description));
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
  roster_.Connected(members, now);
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
    roster_.Remove(rank);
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
  std::vector<RankWarning> warnings = roster_.Warnings();
  for (const auto& [rank, worker] : workers_) {
    if (!roster_.Serves(rank)) continue;
    *status.add_ranks() = worker.description;
    const auto add = [&own = worker.description, &warnings](const std::string& text) {
      warnings.push_back({own.rank(), own.host(), text});
    };
    std::ranges::for_each(worker.warnings, add);
    if (worker.formed) std::ranges::for_each(worker.formed->warnings(), add);
  }
  std::ranges::move(SharedGpus(status), std::back_inserter(warnings));
  std::ranges::move(OddGpus(status), std::back_inserter(warnings));
  for (const std::string& sentence : MergeWarnings(warnings)) status.add_warnings(sentence);
  status.set_expected_ranks(options_.ranks);
  status.set_transport(transport_);
  if (const auto& model = roster_.model()) {
    status.set_model(model->description().name());
    status.set_model_fingerprint(model->description().fingerprint());
    status.set_model_revision(model->description().revision());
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
  return device_.value_or(DeviceKind::kCpu);
}

absl::StatusOr<std::shared_ptr<const internal::ServedModel>> Membership::model() const {
  const absl::MutexLock lock(&mutex_);
  if (!device_) return absl::UnavailableError("no rank has joined yet");
  if (roster_.model() == nullptr) {
    return absl::FailedPreconditionError("the service has no model: start it with --model");
  }
  return roster_.model();
}

}  // namespace ringattn::coordinator

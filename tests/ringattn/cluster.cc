#include "tests/ringattn/cluster.h"

#include <barrier>
#include <condition_variable>
#include <deque>
#include <map>
#include <mutex>
#include <numeric>
#include <set>
#include <thread>

#include "base/status_macros.h"
#include "tests/ringattn/paged_cpu.h"

namespace ringattn::test {
namespace {

using internal::Receive;
using internal::Send;

struct Mailbox {
  std::mutex mutex;
  std::condition_variable changed;
  std::map<std::pair<int, int>, std::deque<Send>> unread;  // By sender and receiver.
  bool aborted = false;
};

// Delivers within Start, so a transfer into the buffer that the next kernel reads always shows.
class CopyTransport final : public internal::Transport {
 public:
  CopyTransport(kernels::Device& device, int rank, int size, std::shared_ptr<Mailbox> mailbox)
      : device_(device), rank_(rank), size_(size), mailbox_(std::move(mailbox)) {}

  TransportKind kind() const override { return TransportKind::kAuto; }
  int rank() const override { return rank_; }
  int size() const override { return size_; }

  absl::StatusOr<kernels::Buffer> ReserveInbox(int64_t bytes) override {
    ASSIGN_OR_RETURN(kernels::Buffer inbox, device_.Allocate(bytes));
    RETURN_IF_ERROR(device_.Fill(inbox.data(), 0xFF, bytes));  // NaN in every type.
    inboxes_.insert(inbox.data());
    return inbox;
  }

  absl::Status Start(std::span<const Send> sends, std::span<const Receive> receives) override {
    RETURN_IF_ERROR(device_.Synchronize());
    std::unique_lock lock(mailbox_->mutex);
    for (const Send& send : sends) mailbox_->unread[{rank_, send.peer}].push_back(send);
    mailbox_->changed.notify_all();
    for (const Receive& receive : receives) {
      std::deque<Send>& queue = mailbox_->unread[{receive.peer, rank_}];
      RETURN_IF_ERROR(Await(lock, [&] { return !queue.empty(); }));
      const Send& send = queue.front();
      const std::byte* inbox = static_cast<const std::byte*>(receive.data) - send.inbox_offset;
      if (send.bytes != receive.bytes || !inboxes_.contains(inbox)) {
        return absl::InternalError("a send and its receive differ in size or place");
      }
      RETURN_IF_ERROR(device_.Copy(receive.data, send.data, send.bytes));
      RETURN_IF_ERROR(device_.Synchronize());
      queue.pop_front();
      mailbox_->changed.notify_all();
    }
    for (const Send& send : sends) {
      RETURN_IF_ERROR(Await(lock, [&] { return mailbox_->unread[{rank_, send.peer}].empty(); }));
    }
    return absl::OkStatus();
  }

  absl::Status Finish() override { return absl::OkStatus(); }
  absl::Status Drain() override { return device_.Synchronize(); }

  void Abort() override {
    const std::lock_guard lock(mailbox_->mutex);
    mailbox_->aborted = true;
    mailbox_->changed.notify_all();
  }

 private:
  absl::Status Await(std::unique_lock<std::mutex>& lock, const std::function<bool()>& ready) {
    mailbox_->changed.wait(lock, [&] { return mailbox_->aborted || ready(); });
    return mailbox_->aborted ? absl::AbortedError("a rank aborted") : absl::OkStatus();
  }

  kernels::Device& device_;
  const int rank_;
  const int size_;
  const std::shared_ptr<Mailbox> mailbox_;
  std::set<const std::byte*> inboxes_;  // Where each has begun.
};

}  // namespace

absl::Status OnThreads(int ranks, const std::function<absl::Status(int)>& body) {
  std::vector<absl::Status> statuses(ranks);
  {
    std::vector<std::jthread> threads(ranks);
    for (int rank = 0; rank < ranks; ++rank) {
      threads[rank] = std::jthread([&, rank] { statuses[rank] = body(rank); });
    }
  }
  absl::Status result;
  for (const absl::Status& status : statuses) {
    if (!absl::IsAborted(status) && !absl::IsUnavailable(status)) result.Update(status);
  }
  for (const absl::Status& status : statuses) result.Update(status);
  return result;
}

std::vector<internal::Rendezvous> ThreadRendezvous(int ranks) {
  const auto entries = std::make_shared<std::vector<std::string>>(ranks);
  const auto barrier = std::make_shared<std::barrier<>>(ranks);
  std::vector<internal::Rendezvous> rendezvous(ranks);
  for (int rank = 0; rank < ranks; ++rank) {
    rendezvous[rank] = [=](std::string own) {
      (*entries)[rank] = std::move(own);
      barrier->arrive_and_wait();
      std::vector<std::string> all = *entries;
      barrier->arrive_and_wait();
      return all;
    };
  }
  return rendezvous;
}

absl::StatusOr<std::unique_ptr<Cluster>> Cluster::Create(DeviceKind device, int ranks,
                                                         std::optional<TransportKind> transport,
                                                         bool paged) {
  auto cluster = std::make_unique<Cluster>();
  cluster->devices_.resize(ranks);
  cluster->transports_.resize(ranks);
  for (auto& opened : cluster->devices_) {
    ASSIGN_OR_RETURN(opened, kernels::OpenDevice({.kind = device, .sharers = ranks}));
    if (paged) opened = WithPages(std::move(opened));
  }
  const std::vector<internal::Rendezvous> rendezvous = ThreadRendezvous(ranks);
  const auto mailbox = std::make_shared<Mailbox>();
  RETURN_IF_ERROR(OnThreads(ranks, [&](int rank) -> absl::Status {
    auto& connected = cluster->transports_[rank];
    if (!transport) {
      connected = std::make_unique<CopyTransport>(cluster->device(rank), rank, ranks, mailbox);
      return absl::OkStatus();
    }
    const internal::TransportOptions options = {
        .kind = *transport, .rank = rank, .size = ranks, .rendezvous = rendezvous[rank]};
    ASSIGN_OR_RETURN(connected, internal::Connect(cluster->device(rank), options));
    return absl::OkStatus();
  }));
  return cluster;
}

absl::Status Cluster::Run(
    int ranks, const std::function<absl::Status(kernels::Device&, const internal::Group&)>& body) {
  std::vector<int> members(ranks);
  std::iota(members.begin(), members.end(), static_cast<int>(devices_.size()) - ranks);
  return OnThreads(ranks, [&](int rank) {
    absl::Status status = body(device(members[rank]), {&transport(members[rank]), members, rank});
    if (!status.ok()) {
      for (const int member : members) transport(member).Abort();
    }
    return status;
  });
}

}  // namespace ringattn::test

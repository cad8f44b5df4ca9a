// Moves bytes between the devices of any ranks that were connected together.
#pragma once

#include <chrono>
#include <cstdint>
#include <functional>
#include <memory>
#include <span>
#include <stop_token>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "kernels/device.h"
#include "ringattn/ring.h"
#include "ringattn/spec.h"

namespace ringattn::internal {

class Pacer;
class Timeline;

// Between two ranks, sends match receives in order and in size. A rank may send to itself.
struct Send {
  int peer = 0;
  const void* data = nullptr;
  int64_t bytes = 0;
  // Where the peer receives it, for transports that write there directly.
  int64_t inbox_offset = 0;
};

struct Receive {
  int peer = 0;
  void* data = nullptr;  // Inside an inbox.
  int64_t bytes = 0;
};

// One thread at a time uses a transport, except for Abort. After any failure it stays failed.
// Destroying a healthy one may wait for its peers to do the same, so abort it first if in doubt.
class Transport {
 public:
  virtual ~Transport() = default;

  virtual TransportKind kind() const = 0;
  virtual int rank() const = 0;
  virtual int size() const = 0;

  // The size of a fixed inbox, which is set aside already. 0 if each is allocated when reserved.
  virtual int64_t fixed_inbox_bytes() const { return 0; }

  // Memory to receive into. All inboxes of a transport may be the same memory, so what arrives in
  // one lasts only until an exchange uses another.
  virtual absl::StatusOr<kernels::Buffer> ReserveInbox(int64_t bytes) = 0;

  // Begins an exchange, which runs after the work queued on the device so far, and beside the work
  // queued next. Only the peers named take part.
  virtual absl::Status Start(std::span<const Send> sends, std::span<const Receive> receives) = 0;

  // Makes the work queued from now on wait for that exchange. One follows each Start.
  virtual absl::Status Finish() = 0;

  // Waits until the device is idle. Results count only if this succeeds.
  virtual absl::Status Drain() = 0;

  // From any thread, and without blocking: ends all waits, on the host and the device, with
  // ABORTED.
  virtual void Abort() = 0;

  // Records the exchanges from now on in `timeline`. Null stops that.
  virtual void Observe(Timeline* timeline) { timeline_ = timeline; }

 protected:
  // Mark the two ends of an exchange, on a GPU's `stream` or else on the host.
  void MarkBegin(std::span<const Receive> receives, void* stream = nullptr);
  void MarkEnd(void* stream = nullptr);

 private:
  Timeline* timeline_ = nullptr;
  int interval_ = 0;
};

using ::ringattn::Rendezvous;  // The coordinator or MPI provides it.

struct TransportOptions {
  TransportKind kind = TransportKind::kAuto;
  int rank = 0;
  int size = 1;
  Rendezvous rendezvous;              // Called a few times, equally often on every rank.
  std::string address = "127.0.0.1";  // This host's, as peers reach it. For Gloo.
  std::stop_token stop;               // Ends the connecting early, with ABORTED.
  std::chrono::milliseconds connect_timeout = std::chrono::minutes(2);

  // The fixed inbox of peer-copy, which limits a job's size. 0: a quarter of the memory budget.
  int64_t inbox_bytes = 0;

  // How long Gloo waits for one message. A peer may compute for hours, so by default only Abort or
  // a broken connection ends a wait.
  std::chrono::milliseconds message_timeout = std::chrono::hours(24 * 365);

  // NCCL calls it from a thread of its own, just before it cuts short the transfers on the GPU.
  std::function<void()> before_abort;
};

// Collective. When it returns, every pair of ranks is connected. `device` outlives the transport.
absl::StatusOr<std::unique_ptr<Transport>> Connect(kernels::Device& device,
                                                   const TransportOptions& options);

// The ranks of a transport that run one job. Groups that share no rank may work at the same time.
struct Group {
  Transport* transport = nullptr;  // May be null if there is one member.
  std::vector<int> members = {0};  // The transport's rank for each of the job's ranks.
  int rank = 0;                    // This process's index in `members`.
  Pacer* pacer = nullptr;          // Null if the job has the device to itself.

  int size() const { return static_cast<int>(members.size()); }
};

// Collective, between host memories, for small data of the same size on every rank. Returns all the
// ranks' bytes, end to end, and leaves the device idle.
absl::StatusOr<std::vector<std::byte>> AllGather(kernels::Device& device, const Group& group,
                                                 std::span<const std::byte> own);

// Waits until the device is idle, through the group's transport if it has one.
absl::Status Drain(kernels::Device& device, const Group& group);

}  // namespace ringattn::internal

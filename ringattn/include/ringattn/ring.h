// Ring attention inside your own program, on your own device buffers. See docs/library.md.
#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "absl/status/statusor.h"
#include "ringattn/spec.h"

namespace ringattn {

// Gives every rank's bytes, by rank, once all have called it.
using Rendezvous = std::function<absl::StatusOr<std::vector<std::string>>(std::string own)>;

struct RingOptions {
  DeviceKind device = DeviceKind::kCuda;  // A GPU is the calling thread's current one.
  TransportKind transport = TransportKind::kAuto;

  // This host's, as other CPU ranks reach it. Empty: loopback on one host, and else its name.
  std::string address;

  // The most device memory that the library may hold. 0: this rank's share of most of it.
  int64_t memory_budget = 0;
};

struct AttentionOptions {
  Strategy strategy = Strategy::kAuto;
  KernelKind kernel = KernelKind::kAuto;  // The first to try.
  bool strided = false;          // K and V may have gaps between rows, as slices of a fused QKV do.
  std::optional<Shards> shards;  // Without them, the library chooses.
};

// One rank's part of one shape of job, with all its memory reserved.
class Attention {
 public:
  virtual ~Attention() = default;

  // The tokens that this rank's rows must hold: those of Q and the outputs, and those of K and V.
  virtual std::span<const TokenRange> query_shard() const = 0;
  virtual std::span<const TokenRange> key_shard() const = 0;
  virtual int64_t query_rows() const = 0;
  virtual int64_t key_rows() const = 0;

  virtual KernelKind kernel() const = 0;

  // Collective, and may be repeated. On a GPU it returns once the work is queued, in order on
  // `stream`, a cudaStream_t. On a CPU it returns when the work is done.
  virtual absl::Status Run(const AttentionTensors& tensors, void* stream = nullptr) = 0;

  // Whether it runs in 8 bits. If the spec asked for that in vain, it is exact, and the obstacle
  // says why. Both are the same on every rank.
  virtual bool sage() const = 0;
  virtual std::string_view sage_obstacle() const = 0;
};

// The connected ranks. One thread at a time uses a ring and its attentions, except for Abort.
class Ring {
 public:
  // Collective. ringattn/mpi.h makes these arguments from a communicator.
  static absl::StatusOr<std::unique_ptr<Ring>> Connect(int rank, int size,
                                                       const Rendezvous& rendezvous,
                                                       const RingOptions& options = {});
  virtual ~Ring() = default;

  // Every rank gives the same arguments. It does not communicate, so it may fail on one rank alone.
  virtual absl::StatusOr<std::unique_ptr<Attention>> Prepare(
      const AttentionSpec& spec, const AttentionOptions& options = {}) = 0;

  // Waits for all runs so far. Their results count only if this succeeds.
  virtual absl::Status Wait() = 0;

  // From any thread: ends this rank's waits for its peers with ABORTED. The ring stays failed.
  virtual void Abort() = 0;
};

}  // namespace ringattn

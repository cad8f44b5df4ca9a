// Runs one rank's part of an attention job, on a CPU or a GPU.
#pragma once

#include <cstdint>
#include <memory>

#include "absl/status/statusor.h"
#include "kernels/device.h"
#include "ringattn/plan/sharding.h"
#include "ringattn/plan/valid_spec.h"
#include "ringattn/transports/transport.h"

namespace ringattn::internal {

struct ExecutorOptions {
  KernelKind kernel = KernelKind::kAuto;  // The first to try.

  // Whether Run's tensors may have gaps between rows, as slices of a fused QKV do. If so, there is
  // room to pack what must be sent.
  bool strided = false;

  // For benchmarks. The group is this rank alone, yet it runs the whole part of rank
  // `ring_share_rank` of the layout. Whatever it would receive, it sends itself from its own shard.
  // The mesh is a ring, or Ulysses with equal shares of rows and heads.
  bool ring_share = false;
  int ring_share_rank = 0;
};

class Executor {
 public:
  // Plans, and reserves all memory. It does not communicate, so ranks may fail here apart.
  static absl::StatusOr<std::unique_ptr<Executor>> Create(kernels::Device& device, Group group,
                                                          const ValidSpec& spec,
                                                          const Layout& layout,
                                                          const ExecutorOptions& options);
  virtual ~Executor() = default;

  // Collective. Queues one pass over this rank's shards (ShardOf), and allocates nothing. It may be
  // called again, as a model does for each layer. Drain the group before trusting the results.
  virtual absl::Status Run(const AttentionTensors& tensors) = 0;

  virtual KernelKind kernel() const = 0;

  // Records the kernels and transfers of the passes from now on in `timeline`. Null stops that.
  virtual void Observe(Timeline* timeline) = 0;
};

}  // namespace ringattn::internal

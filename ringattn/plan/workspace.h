// The memory that an executor needs. Pure, so that a job can be admitted before it starts.
#pragma once

#include <array>
#include <cstdint>

#include "ringattn/plan/plan.h"
#include "ringattn/plan/problem.h"
#include "ringattn/plan/sharding.h"
#include "ringattn/plan/valid_spec.h"

namespace ringattn::internal {

// Adds a region to an allocation of `total` bytes, and returns its offset.
int64_t Carve(int64_t& total, int64_t bytes);

// Byte offsets of the five tensors of a job. One that is not needed takes no room.
struct TensorOffsets {
  int64_t q = 0;
  int64_t k = 0;
  int64_t v = 0;
  int64_t out = 0;
  int64_t lse = 0;
};

// The one description of an executor's allocations, which both sizes and carves them.
struct Workspace {
  // The inbox is laid out alike on every rank, so a sender knows where its bytes land.
  std::array<int64_t, 2> ring_k = {};  // The ping-pong buffers. In 8 bits, these hold pages.
  std::array<int64_t, 2> ring_v = {};
  TensorOffsets received;  // From other head groups: their rows' inputs, and their heads' results.
  int64_t inbox_bytes = 0;

  // Inputs that were packed or padded, and results that have yet to be put in the caller's form.
  TensorOffsets staged;
  int64_t scratch_bytes = 0;

  // In 8 bits, of every position's keys. They are in the inbox if there are several positions.
  int64_t summaries = 0;
  int64_t summary_bytes = 0;  // For each chunk of heads.

  // The values of a known block mask. Unlike the rest, they last from one pass to the next.
  int64_t block_mask_bytes = 0;
};

Workspace DescribeWorkspace(const ValidSpec& spec, const Layout& layout, int rank, const Plan& plan,
                            const HeadFormat& format, bool strided);

// An upper bound on what Executor::Create allocates on `rank`, whichever kernel runs.
int64_t ExecutorBytes(const ValidSpec& spec, const Layout& layout, int rank, bool strided);

// The part of that which is an inbox, on every rank alike.
int64_t InboxBytes(const ValidSpec& spec, const Layout& layout, DeviceKind device);

// The bytes that all ranks together send each other in one pass, leaving out any padding of heads.
int64_t ExchangedBytes(const ValidSpec& spec, const Layout& layout);

}  // namespace ringattn::internal

// Puts a rank's tensors in the form that its ring position computes on, and the results back.
#pragma once

#include <cstdint>

#include "absl/status/status.h"
#include "kernels/device.h"
#include "ringattn/plan/plan.h"
#include "ringattn/plan/problem.h"
#include "ringattn/plan/workspace.h"

namespace ringattn::internal {

// One rank's place in a job, and all that follows from it. It never changes.
struct Assignment {
  ValidSpec spec;
  Layout layout;
  int position = 0;
  int group = 0;
  int64_t query_rows = 0;  // In the caller's tensors.
  int64_t key_rows = 0;
  bool strided = false;
  bool ring_share = false;
  HeadFormat format;
  Plan plan;
  Workspace space;

  const Mesh& mesh() const { return layout.mesh; }
  int RankOf(int at_position, int of_group) const {
    return at_position * mesh().head_groups + of_group;
  }
};

// The caller's tensors with explicit strides, or INVALID_ARGUMENT if they cannot be used.
absl::StatusOr<AttentionTensors> CheckTensors(const Assignment& job, AttentionTensors tensors);

// A plain ring uses the caller's tensors in place, unless their heads must be padded, or K and V
// must be packed to be sent. A mesh with several head groups has an AllToAll instead.
class Staging {
 public:
  Staging(kernels::Device& device, const Assignment& job, const kernels::Buffer& scratch)
      : device_(device), job_(job), scratch_(scratch) {}

  // The operands of step 0, from tensors that passed CheckTensors.
  absl::StatusOr<kernels::Operands> Before(const AttentionTensors& tensors);
  absl::Status After(const AttentionTensors& tensors);

 private:
  // `size` is a head's for the caller, and `offset` is in the scratch.
  absl::StatusOr<ConstRows> Bring(ConstRows from, Side side, int size, int padded_size,
                                  int64_t offset);

  kernels::Device& device_;
  const Assignment& job_;
  const kernels::Buffer& scratch_;
};

}  // namespace ringattn::internal

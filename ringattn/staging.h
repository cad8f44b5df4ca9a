// Puts a rank's tensors in the form that its ring position computes on, and the results back.
#pragma once

#include <cstddef>
#include <cstdint>

#include "absl/status/status.h"
#include "kernels/device.h"
#include "ringattn/exchange.h"
#include "ringattn/plan/plan.h"
#include "ringattn/plan/problem.h"
#include "ringattn/plan/workspace.h"

namespace ringattn::internal {

// One rank's place in a job, and all that follows from it. It never changes.
struct Assignment {
  ValidSpec spec;
  Mesh mesh;
  int position = 0;
  int group = 0;
  bool strided = false;
  bool ring_share = false;
  HeadFormat format;
  Plan plan;
  Workspace space;

  GroupHeads heads(int of_group) const { return HeadsOfGroup(spec, mesh, of_group); }
  RowRun query_rows(int of_group) const { return RowsOfGroup(plan.query_rows, mesh, of_group); }
  RowRun key_rows(int of_group) const { return RowsOfGroup(plan.key_rows, mesh, of_group); }
  int RankOf(int at_position, int of_group) const {
    return at_position * mesh.head_groups + of_group;
  }
};

// A plain ring uses the caller's tensors in place, unless their heads must be padded, or K and V
// must be packed to be sent. With several head groups, the ranks of a position trade rows for heads
// in an all-to-all before the ring, and trade back after it.
class Staging {
 public:
  Staging(kernels::Device& device, const Assignment& job, Exchange& exchange, std::byte* scratch)
      : device_(device), job_(job), exchange_(exchange), scratch_(scratch) {}

  // The caller's tensors with explicit strides, or INVALID_ARGUMENT if they cannot be used.
  absl::StatusOr<AttentionTensors> Check(AttentionTensors tensors) const;

  // The operands of step 0, from tensors that passed Check.
  absl::StatusOr<kernels::Operands> Before(const AttentionTensors& tensors);
  absl::Status After(const AttentionTensors& tensors);

 private:
  // One tensor of the caller's, and the room for it elsewhere.
  struct Part {
    DType dtype;
    int size;  // Of a head, for the caller.
    int padded_size;
    int64_t staged;  // Offsets in the workspace.
    int64_t received;

    int64_t Bytes(int64_t rows, int heads) const {
      return rows * heads * padded_size * SizeOf(dtype);
    }
  };
  enum class Side { kQuery, kKey };

  absl::StatusOr<ConstRows> Bring(ConstRows from, const Part& part, Side side);
  absl::StatusOr<ConstRows> Scatter(ConstRows from, const Part& part, Side side);
  absl::Status Pack(ConstRows from, const Part& part, int64_t rows, HeadRange heads, void* to);
  void Return(const Part& part);
  absl::Status Unpack(const Part& part, Rows to);

  kernels::Device& device_;
  const Assignment& job_;
  Exchange& exchange_;
  std::byte* const scratch_;
};

}  // namespace ringattn::internal

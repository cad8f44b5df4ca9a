// One rank's part of a resident context, and of attention against resident keys, on a CPU or a GPU.
#pragma once

#include <cstdint>
#include <memory>

#include "absl/status/statusor.h"
#include "kernels/device.h"
#include "ringattn/exchange.h"
#include "ringattn/plan/context_plan.h"

namespace ringattn::internal {

// Queues a copy of [rows, heads, size] into a dense tensor, filling each head up with zeros.
absl::Status CopyPadded(kernels::Device& device, DType dtype, int64_t rows, int64_t heads,
                        ConstRows from, int size, void* to, int padded_size);

// The rank's pages of K and V, as kernels read them. It does not know how many are in use.
class KeyStore {
 public:
  // Reserves the rank's share of `spec`'s keys and values, which are one sequence.
  static absl::StatusOr<KeyStore> Create(kernels::Device& device, const ValidSpec& spec, int ranks,
                                         int rank);

  const Paging& paging() const { return paging_; }

  // The rank's rows of the tokens from `begin` up to `end`.
  RowRun RowsOf(int64_t begin, int64_t end) const;

  // Queues a copy into `rows` from dense tensors on the device.
  absl::Status Write(RowRun rows, const void* k, const void* v);

  // K and V of a context of `tokens`.
  kernels::Operands Read(int64_t tokens) const;

 private:
  KeyStore(kernels::Device& device, const ValidSpec& spec, int ranks, int rank)
      : device_(device),
        spec_(spec),
        format_(spec, device.info().kind),
        paging_(spec->kv_lengths[0], ranks),
        rank_(rank) {}

  kernels::Device& device_;
  ValidSpec spec_;
  HeadFormat format_;
  Paging paging_;
  int rank_;
  kernels::Buffer k_;
  kernels::Buffer v_;
};

struct ContextOptions {
  KernelKind kernel = KernelKind::kAuto;  // The first to try.
  int processors = 0;                     // To split the keys for. 0: the device's.
};

class ContextExecutor {
 public:
  // As Executor::Create.
  static absl::StatusOr<std::unique_ptr<ContextExecutor>> Create(kernels::Device& device,
                                                                 Group group, const ValidSpec& spec,
                                                                 ContextPlan plan,
                                                                 const ContextOptions& options);

  // As Executor::Run, on the rank's queries and any K and V that they bring. The results are dense.
  // `resident` has the K and V of the plan's keys.
  absl::Status Run(const AttentionTensors& tensors, const kernels::Operands& resident);

  KernelKind kernel() const { return kind_; }

 private:
  ContextExecutor(kernels::Device& device, const ValidSpec& spec, ContextPlan plan, KernelKind kind,
                  int splits, const ContextWorkspace& space, Exchange exchange);

  absl::Status RunStages(const AttentionTensors& tensors, const kernels::Operands& resident);
  absl::Status GatherQueries(ConstRows own);
  absl::Status AttendToResidentKeys(const kernels::Operands& resident, const void* dense_bias);
  absl::Status AttendToBroughtKeys(const AttentionTensors& tensors);
  absl::Status ReturnPartials();
  absl::Status Trade();

  // `keys`, with these queries, and with the partial results from part `first` on.
  kernels::Operands Complete(kernels::Operands keys, const std::byte* queries, int first) const;
  float* Scratch(int64_t offset) const {
    return reinterpret_cast<float*>(scratch_.data() + offset);
  }
  float* Inbox(int64_t offset) const { return reinterpret_cast<float*>(exchange_.inbox(offset)); }
  RowRun QueriesOf(int rank) const { return plan_.queries[rank]; }

  kernels::Device& device_;
  const ValidSpec spec_;
  const HeadFormat format_;
  const ContextPlan plan_;
  const int ranks_ = plan_.ranks();
  const int rank_ = plan_.rank;
  const KernelKind kind_;
  const int splits_;
  const ContextWorkspace space_;
  Exchange exchange_;
  kernels::Buffer scratch_;
  std::unique_ptr<kernels::BlockKernel> kernel_;  // Null with no query.
  std::unique_ptr<kernels::BlockKernel> brought_kernel_;
};

}  // namespace ringattn::internal

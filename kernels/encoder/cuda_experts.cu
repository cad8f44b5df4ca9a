// Experts on a GPU. A grouped product is one batched product of cuBLAS with an entry for each tile,
// whose matrices a kernel chooses. So the routing never leaves the device.
#include <cublas_v2.h>

#include <algorithm>
#include <bit>
#include <cmath>
#include <string>

#include "kernels/encoder/decoder_cuda.cuh"
#include "kernels/encoder/experts.h"
#include "kernels/encoder/router.h"

namespace ringattn::kernels {
namespace decoder_cuda {
namespace {

constexpr int kThreads = 128;
constexpr int kSortWarps = 32;
constexpr int kFewestTileRows = 16;  // Keeps every tile aligned as cuBLAS needs.
constexpr int kMostTileRows = 256;
constexpr int64_t kWorkspaceBytes = 32 << 20;  // What cuBLAS asks for on Hopper.

template <typename T>
__global__ void ChooseKernel(const T* logits, bool renormalize, Routing routing) {
  const int64_t row = GlobalThread();
  if (row < routing.rows) ChooseExperts(logits + row * routing.experts, renormalize, routing, row);
}

// The sort has a block for each expert, whose warps take a stretch of the pairs each. This calls
// `visit` with the expert's pairs in the warp's stretch and their places there, and counts them.
template <typename Visit>
__device__ int ForEachOwnPair(const Routing& routing, const Visit& visit) {
  const int lane = threadIdx.x % 32;
  const auto stretch = static_cast<int>(RoundUp(CeilDiv(routing.pairs(), kSortWarps), 32));
  const int first = threadIdx.x / 32 * stretch;
  int count = 0;
#pragma unroll 4
  for (int i = 0; i < stretch; i += 32) {
    const int pair = first + i + lane;
    const bool own =
        pair < routing.pairs() && routing.choices[pair] == static_cast<int>(blockIdx.x);
    const unsigned owners = __ballot_sync(~0U, own);
    if (own) visit(pair, count + __popc(owners & ((1U << lane) - 1)));
    count += __popc(owners);
  }
  return count;
}

// `counts` is [experts, kSortWarps].
__global__ void __launch_bounds__(32 * kSortWarps) CountKernel(Routing routing, int32_t* counts) {
  const int count = ForEachOwnPair(routing, [](int, int) {});
  if (threadIdx.x % 32 == 0) counts[blockIdx.x * kSortWarps + threadIdx.x / 32] = count;
}

// An expert's pairs keep their order, so the same call always gives the same bits.
__global__ void __launch_bounds__(32 * kSortWarps)
    PlaceKernel(Routing routing, const int32_t* counts) {
  static_assert(kMaxExperts <= 32 * kSortWarps);
  const auto count_of = [&](int expert, int warps) {
    int count = 0;
    for (int warp = 0; warp < warps; ++warp) count += counts[expert * kSortWarps + warp];
    return count;
  };
  __shared__ int earlier_slots;
  if (threadIdx.x == 0) earlier_slots = 0;
  __syncthreads();
  if (threadIdx.x < blockIdx.x) {
    const int64_t slots = RoundUp(count_of(threadIdx.x, kSortWarps), routing.tile_rows);
    atomicAdd(&earlier_slots, static_cast<int>(slots));
  }
  __syncthreads();
  const int first = earlier_slots + count_of(blockIdx.x, threadIdx.x / 32);
  ForEachOwnPair(routing, [&](int pair, int place) {
    const int slot = routing.pair_slots[pair] = first + place;
    routing.slot_rows[slot] = pair / routing.active;
    if (slot % routing.tile_rows == 0) routing.tile_experts[slot / routing.tile_rows] = blockIdx.x;
  });
}

// `pointers` is [3, tiles]: to the weights, the inputs and the outputs.
__global__ void PointKernel(Routing routing, GroupedLinearArgs args, int64_t size,
                            const void** pointers) {
  const int64_t tile = GlobalThread();
  const int64_t tiles = routing.tiles();
  if (tile >= tiles) return;
  const auto row_of = [&](const void* matrix, int64_t row, int width) {
    return static_cast<const char*>(matrix) + row * width * size;
  };
  const int64_t expert = routing.tile_experts[tile];
  pointers[tile] = row_of(args.weights, expert * args.outputs, args.inputs);
  pointers[tiles + tile] = row_of(args.in, tile * routing.tile_rows, args.inputs);
  pointers[2 * tiles + tile] = row_of(args.out, tile * routing.tile_rows, args.outputs);
}

// A thread takes one run of a row.
template <typename R>
__global__ void CombineKernel(Routing routing, int runs, const R* in, R* out) {
  const int64_t row = GlobalThread() / runs;
  if (row >= routing.rows) return;
  const int64_t run = GlobalThread() - row * runs;
  float sums[R::kSize] = {};
  for (int64_t pair = row * routing.active; pair < (row + 1) * routing.active; ++pair) {
    const R term = in[int64_t{routing.pair_slots[pair]} * runs + run];
    const float share = routing.shares[pair];
    for (int i = 0; i < R::kSize; ++i) sums[i] += share * static_cast<float>(term.values[i]);
  }
  R result;
  for (int i = 0; i < R::kSize; ++i) result.values[i] = static_cast<typename R::Element>(sums[i]);
  out[row * runs + run] = result;
}

absl::Status Check(cublasStatus_t status) {
  if (status == CUBLAS_STATUS_SUCCESS) return absl::OkStatus();
  return absl::InternalError(std::string("the experts' product: ") + cublasGetStatusString(status));
}

class CudaExpertOps final : public ExpertOps {
 public:
  CudaExpertOps(Device& device, DType dtype) : device_(device), dtype_(dtype) {}

  // Larger tiles multiply faster, and smaller ones are padded less.
  int TileRows(int64_t pairs, int experts) const override {
    const auto balanced = static_cast<unsigned>(4 * std::sqrt(1.0 * pairs / experts));
    return std::clamp<int>(std::bit_floor(balanced), kFewestTileRows, kMostTileRows);
  }

  absl::Status Reserve(const RoutingSizes& most) override {
    cuda::Activate(device_);
    cublasHandle_t handle = nullptr;
    RETURN_IF_ERROR(Check(cublasCreate(&handle)));
    handle_.reset(handle);
    RETURN_IF_ERROR(
        Check(cublasSetMathMode(handle, CUBLAS_MATH_DISALLOW_REDUCED_PRECISION_REDUCTION)));
    ASSIGN_OR_RETURN(workspace_, device_.Allocate(kWorkspaceBytes));
    ASSIGN_OR_RETURN(counts_, device_.Allocate(most.experts * kSortWarps * sizeof(int32_t)));
    ASSIGN_OR_RETURN(pointers_,
                     device_.Allocate(most.slots() / kFewestTileRows * 3 * sizeof(void*)));
    return absl::OkStatus();
  }

  absl::Status Route(const void* logits, bool renormalize, const Routing& routing) override {
    RETURN_IF_ERROR(device_.Fill(routing.slot_rows, 0, routing.slots() * sizeof(int32_t)));
    RETURN_IF_ERROR(device_.Fill(routing.tile_experts, 0, routing.tiles() * sizeof(int32_t)));
    cudaStream_t stream = cuda::Activate(device_);
    int32_t* counts = counts_.data<int32_t>();
    return LaunchFor(dtype_, 1, [&](auto run) {
      ChooseKernel<<<CeilDiv(routing.rows, kThreads), kThreads, 0, stream>>>(
          static_cast<const typename decltype(run)::Element*>(logits), renormalize, routing);
      CountKernel<<<routing.experts, 32 * kSortWarps, 0, stream>>>(routing, counts);
      PlaceKernel<<<routing.experts, 32 * kSortWarps, 0, stream>>>(routing, counts);
    });
  }

  absl::Status GroupedLinear(const Routing& routing, const GroupedLinearArgs& args) override {
    cudaStream_t stream = cuda::Activate(device_);
    const auto tiles = static_cast<int>(routing.tiles());
    PointKernel<<<CeilDiv(tiles, kThreads), kThreads, 0, stream>>>(routing, args, SizeOf(dtype_),
                                                                   pointers_.data<const void*>());
    RETURN_IF_CUDA_ERROR(cudaGetLastError());
    // Setting the stream forgets the workspace.
    RETURN_IF_ERROR(Check(cublasSetStream(handle_.get(), stream)));
    RETURN_IF_ERROR(Check(cublasSetWorkspace(handle_.get(), workspace_.data(), workspace_.size())));
    constexpr cudaDataType_t kTypes[] = {CUDA_R_32F, CUDA_R_16F, CUDA_R_16BF};
    const cudaDataType_t type = kTypes[static_cast<int>(dtype_)];
    void* const* pointers = pointers_.data<void*>();
    const float one = 1;
    const float zero = 0;
    // cuBLAS is column-major, so it sees each matrix transposed.
    return Check(cublasGemmBatchedEx(
        handle_.get(), CUBLAS_OP_T, CUBLAS_OP_N, args.outputs, routing.tile_rows, args.inputs, &one,
        pointers, type, args.inputs, pointers + tiles, type, args.inputs, &zero,
        pointers + 2 * tiles, type, args.outputs, tiles, CUBLAS_COMPUTE_32F, CUBLAS_GEMM_DEFAULT));
  }

  absl::Status Combine(const Routing& routing, int width, const void* in, void* out) override {
    cudaStream_t stream = cuda::Activate(device_);
    return LaunchFor(dtype_, width, [&](auto run) {
      using R = decltype(run);
      const int runs = width / R::kSize;
      CombineKernel<<<CeilDiv(routing.rows * runs, kThreads), kThreads, 0, stream>>>(
          routing, runs, static_cast<const R*>(in), static_cast<R*>(out));
    });
  }

 private:
  Device& device_;
  const DType dtype_;
  Buffer workspace_;
  Buffer counts_;
  Buffer pointers_;
  std::unique_ptr<cublasContext, cublasStatus_t (*)(cublasHandle_t)> handle_ = {nullptr,
                                                                                cublasDestroy};
};

}  // namespace
}  // namespace decoder_cuda

std::unique_ptr<ExpertOps> CreateCudaExpertOps(Device& device, DType dtype) {
  return std::make_unique<decoder_cuda::CudaExpertOps>(device, dtype);
}

}  // namespace ringattn::kernels

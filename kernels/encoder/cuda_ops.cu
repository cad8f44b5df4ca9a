// The encoder's operations on a GPU: products on cuBLASLt, and a launch for each of the others.
#include <algorithm>
#include <bit>
#include <string>

#include "kernels/arithmetic.h"
#include "kernels/cuda/matmul.h"
#include "kernels/cuda/runtime.h"
#include "kernels/encoder/backends.h"
#include "kernels/encoder/cuda_kernels.cuh"

namespace ringattn::kernels {
namespace encoder_cuda {
namespace {

constexpr int64_t kWorkspaceBytes = 32 << 20;  // What cuBLAS asks for on Hopper.

// An activation that the product applies itself saves writing and reading its widest tensor.
// cuBLASLt's GELU is the tanh form, within 5e-4 of the exact one, which only bf16's rounding hides.
// Its ReLU could turn the NaN of an overflow in f16 into 0.
cuda::Epilogue EpilogueFor(const LinearArgs& args, DType dtype) {
  if (!args.activation || dtype != DType::kBF16 || args.inputs % 8 != 0 || args.outputs % 8 != 0 ||
      args.activation == Activation::kSilu) {
    return cuda::Epilogue::kNone;
  }
  return args.activation == Activation::kRelu ? cuda::Epilogue::kRelu : cuda::Epilogue::kGeluTanh;
}

template <typename T>
class CudaOps final : public EncoderOps {
 public:
  CudaOps(Device& device, DType dtype, Buffer workspace)
      : device_(device), dtype_(dtype), workspace_(std::move(workspace)) {}

  absl::Status Embed(const EmbedArgs& args) override {
    return Launch(IsWide(args.width) ? EmbedKernel<Wide> : EmbedKernel<Single>,
                  CeilDiv(args.rows, kWarps), args);
  }

  absl::Status Linear(const LinearArgs& args) override {
    const cuda::Epilogue epilogue = EpilogueFor(args, dtype_);
    RETURN_IF_ERROR(cuda::Multiply(device_,
                                   {.dtype = dtype_,
                                    .rows = args.rows,
                                    .columns = args.outputs,
                                    .depth = args.inputs,
                                    .left = {args.in},
                                    .right = {args.weight},
                                    .right_transposed = true,
                                    .bias = args.bias,
                                    .out = {args.out},
                                    .epilogue = epilogue},
                                   workspace_));
    if (!args.activation || epilogue != cuda::Epilogue::kNone) return absl::OkStatus();
    const int64_t packs = args.rows * Packs(args.outputs);
    return Launch(IsWide(args.outputs) ? ActivateKernel<Wide> : ActivateKernel<Single>,
                  CeilDiv(packs, kThreads), *args.activation, args.out, packs);
  }

  absl::Status Norm(const NormArgs& args) override {
    const bool wide = IsWide(args.width);
    const auto adding = wide ? NormKernel<Wide, true> : NormKernel<Single, true>;
    const auto plain = wide ? NormKernel<Wide, false> : NormKernel<Single, false>;
    return Launch(args.residual != nullptr ? adding : plain, CeilDiv(args.rows, kWarps), args);
  }

  absl::Status Gate(const GateArgs& args) override {
    return Launch(IsWide(args.width) ? GateKernel<Wide> : GateKernel<Single>,
                  CeilDiv(args.rows * Packs(args.width), kThreads), args);
  }

  absl::Status FillAngles(const AngleArgs& args) override {
    return Launch(AnglesKernel, CeilDiv(args.rows * args.pairs, kThreads), args);
  }

  absl::Status Rotate(const RotateArgs& args) override {
    const int half = args.head_size / 2;
    const int lanes = std::min(std::bit_ceil<unsigned>(Packs(half)), 32U);
    return Launch(IsWide(half) ? RotateKernel<Wide> : RotateKernel<Single>,
                  CeilDiv(args.rows * (args.heads + args.kv_heads) * lanes, kThreads), args, lanes);
  }

  absl::Status ReduceRows(const ReduceArgs& args) override {
    return Launch(ReduceRowsKernel<T>, dim3(args.count, CeilDiv(args.width, kThreads)), args);
  }

 private:
  using Wide = Pack<T, 16 / sizeof(T)>;
  using Single = Pack<T, 1>;

  static bool IsWide(int64_t count) { return count % Wide::kSize == 0; }
  static int64_t Packs(int64_t count) { return IsWide(count) ? count / Wide::kSize : count; }

  template <typename... Args>
  absl::Status Launch(void (*kernel)(Args...), dim3 grid, Args... args) {
    if (grid.x == 0) return absl::OkStatus();
    kernel<<<grid, kThreads, 0, cuda::Activate(device_)>>>(args...);
    return cuda::ToStatus(cudaGetLastError(), "launching an encoder kernel");
  }

  Device& device_;
  const DType dtype_;
  const Buffer workspace_;
};

}  // namespace
}  // namespace encoder_cuda

absl::StatusOr<std::unique_ptr<EncoderOps>> CreateCudaEncoderOps(Device& device, DType dtype) {
  using encoder_cuda::CudaOps;
  if (dtype == DType::kBF16 && device.info().compute_capability < 80) {
    return absl::InvalidArgumentError("dtype is bf16, which the " + device.info().name +
                                      " cannot multiply: use f16 or f32");
  }
  ASSIGN_OR_RETURN(Buffer workspace, device.Allocate(encoder_cuda::kWorkspaceBytes));
  if (dtype == DType::kF32)
    return std::make_unique<CudaOps<float>>(device, dtype, std::move(workspace));
  if (dtype == DType::kF16)
    return std::make_unique<CudaOps<__half>>(device, dtype, std::move(workspace));
  return std::make_unique<CudaOps<__nv_bfloat16>>(device, dtype, std::move(workspace));
}

}  // namespace ringattn::kernels

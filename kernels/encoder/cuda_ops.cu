// The encoder's operations on a GPU: products on Hopper's own kernel or on cuBLASLt, and a launch
// for each of the others.
#include <algorithm>
#include <bit>
#include <string>

#include "kernels/arithmetic.h"
#include "kernels/cuda/runtime.h"
#include "kernels/encoder/backends.h"
#include "kernels/encoder/cuda_kernels.cuh"
#include "kernels/encoder/hopper/products.h"
#include "kernels/encoder/library_products.h"

namespace ringattn::kernels {
namespace encoder_cuda {
namespace {

template <typename T>
class CudaOps final : public EncoderOps {
 public:
  CudaOps(Device& device, LibraryProducts library, std::optional<HopperProducts> hopper)
      : device_(device), library_(std::move(library)), hopper_(std::move(hopper)) {
    // Code that was compiled for an older GPU does not wait for the kernel before it.
    cudaFuncAttributes code = {};
    cudaFuncGetAttributes(&code, AnglesKernel);
    starts_early_ = code.ptxVersion >= 90;
  }

  absl::Status Tune(const LinearArgs& args) override {
    return OnHopper(args) ? absl::OkStatus() : library_.Tune(args);
  }

  absl::Status Embed(const EmbedArgs& args) override {
    return Launch(IsWide(args.width) ? EmbedKernel<Wide> : EmbedKernel<Single>,
                  CeilDiv(args.rows, kWarps), args);
  }

  absl::Status Linear(const LinearArgs& args) override {
    if (OnHopper(args) && HopperProducts::Finishes(args)) return hopper_->Run(args);
    return LinearInSteps(args, [this](const LinearArgs& plain) { return Multiply(plain); });
  }

  absl::Status Norm(const NormArgs& args) override {
    if (!IsWide(args.width)) return LaunchNorm<Single, 32, false>(args);
    const bool shared = NeedsBlock(args.width);
    if (args.quantized.values == nullptr) {
      return shared ? LaunchNorm<Wide, kThreads, false>(args) : LaunchNorm<Wide, 32, false>(args);
    }
    if constexpr (sizeof(T) == 2) {
      return shared ? LaunchNorm<Wide, kThreads, true>(args) : LaunchNorm<Wide, 32, true>(args);
    }
    return NoFp8();
  }

  absl::Status Quantize(const QuantizeArgs& args) override {
    if constexpr (sizeof(T) == 2) {
      if (!IsWide(args.width)) return NoFp8();
      return NeedsBlock(args.width)
                 ? Launch(QuantizeKernel<Wide, kThreads>, args.rows, args)
                 : Launch(QuantizeKernel<Wide, 32>, CeilDiv(args.rows, kWarps), args);
    }
    return NoFp8();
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
                  CeilDiv(args.rows * (args.heads + args.kv_heads) * lanes, kThreads),
                  RotateInLanes{args, lanes});
  }

  absl::Status ReduceRows(const ReduceArgs& args) override {
    return Launch(ReduceRowsKernel<T>, dim3(args.count, CeilDiv(args.width, kReduceColumns)), args);
  }

 private:
  using Wide = Pack<T, 16 / sizeof(T)>;
  using Single = Pack<T, 1>;

  static bool IsWide(int64_t count) { return count % Wide::kSize == 0; }
  static int64_t Packs(int64_t count) { return IsWide(count) ? count / Wide::kSize : count; }

  // Whether a row is more than a warp keeps in registers.
  static bool NeedsBlock(int width) { return width > 4 * 32 * Wide::kSize; }

  bool OnHopper(const LinearArgs& args) const { return hopper_ && HopperProducts::Takes(args); }

  absl::Status Multiply(const LinearArgs& args) {
    if (OnHopper(args)) return hopper_->Run(args);
    if (args.fp8()) return NoFp8();
    RETURN_IF_ERROR(library_.Run(args));
    if (!args.activation || library_.Activates(args)) return absl::OkStatus();
    const int64_t packs = args.rows * Packs(args.outputs);
    return Launch(IsWide(args.outputs) ? ActivateKernel<Wide> : ActivateKernel<Single>,
                  CeilDiv(packs, kThreads), ActivateArgs{*args.activation, args.out, packs});
  }

  template <typename P, int kLanes, bool kQuantizes>
  absl::Status LaunchNorm(const NormArgs& args) {
    if (!kQuantizes && args.quantized.values != nullptr) return NoFp8();
    return Launch(args.residual != nullptr ? NormKernel<P, kLanes, true, kQuantizes>
                                           : NormKernel<P, kLanes, false, kQuantizes>,
                  CeilDiv(args.rows * kLanes, kThreads), args);
  }

  template <typename Args>
  absl::Status Launch(void (*kernel)(Args), dim3 grid, const Args& args) {
    if (grid.x == 0) return absl::OkStatus();
    const cuda::KernelLaunch launch = {.kernel = reinterpret_cast<const void*>(kernel),
                                       .grid = grid,
                                       .threads = kThreads,
                                       .starts_early = starts_early_};
    return cuda::Launch(device_, launch, args, "launching an encoder kernel");
  }

  Device& device_;
  LibraryProducts library_;
  const std::optional<HopperProducts> hopper_;
  bool starts_early_ = false;
};

}  // namespace
}  // namespace encoder_cuda

absl::StatusOr<std::unique_ptr<EncoderOps>> CreateCudaEncoderOps(Device& device, DType dtype,
                                                                 bool batch_invariant) {
  using encoder_cuda::CudaOps;
  if (dtype == DType::kBF16 && device.info().compute_capability < 80) {
    return absl::InvalidArgumentError("dtype is bf16, which the " + device.info().name +
                                      " cannot multiply: use f16 or f32");
  }
  ASSIGN_OR_RETURN(auto library,
                   encoder_cuda::LibraryProducts::Create(device, dtype, batch_invariant));
  std::optional<encoder_cuda::HopperProducts> hopper;
  if (HasHopperProducts(device.info(), dtype)) {
    ASSIGN_OR_RETURN(hopper, encoder_cuda::HopperProducts::Create(device, dtype));
  }
  if (dtype == DType::kF32) {
    return std::make_unique<CudaOps<float>>(device, std::move(library), std::move(hopper));
  }
  if (dtype == DType::kF16) {
    return std::make_unique<CudaOps<__half>>(device, std::move(library), std::move(hopper));
  }
  return std::make_unique<CudaOps<__nv_bfloat16>>(device, std::move(library), std::move(hopper));
}

}  // namespace ringattn::kernels

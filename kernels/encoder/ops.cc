#include "kernels/encoder/ops.h"

#include <utility>

#include "base/status_macros.h"
#include "kernels/encoder/backends.h"

namespace ringattn::kernels {

bool HasHopperProducts(const DeviceInfo& device, DType dtype) {
  return device.kind == DeviceKind::kCuda && device.compute_capability == 90 &&
         dtype != DType::kF32;
}

bool MultipliesInFp8(const DeviceInfo& device, DType dtype, int inputs, int outputs) {
  return HasHopperProducts(device, dtype) && inputs % kFp8Block == 0 && outputs % 16 == 0;
}

absl::Status NoFp8() { return absl::InternalError("this operation cannot run in FP8"); }

absl::StatusOr<std::unique_ptr<EncoderOps>> EncoderOps::Create(Device& device, DType dtype,
                                                               bool batch_invariant) {
#ifdef RINGATTN_CUDA
  if (device.info().kind == DeviceKind::kCuda) {
    return CreateCudaEncoderOps(device, dtype, batch_invariant);
  }
#endif
  return CreateCpuEncoderOps(device, dtype, batch_invariant);
}

absl::Status EncoderOps::LinearInSteps(
    LinearArgs args, absl::FunctionRef<absl::Status(const LinearArgs&)> multiply) {
  if (args.gated()) {
    const GateArgs gate = {args.rows, args.outputs / 2, *args.activation, args.before_gate,
                           args.out};
    args.out = std::exchange(args.before_gate, nullptr);
    args.activation.reset();
    RETURN_IF_ERROR(multiply(args));
    return Gate(gate);
  }
  std::optional<RotateArgs> rotate = std::exchange(args.rotate, std::nullopt);
  RETURN_IF_ERROR(multiply(args));
  if (!rotate) return absl::OkStatus();
  rotate->rows = args.rows;
  rotate->qkv = args.out;
  return Rotate(*rotate);
}

}  // namespace ringattn::kernels

// Experts on a CPU. A tile is one slot, so nothing is padded, and each expert runs one product.
#include "kernels/encoder/experts.h"

#include <numeric>
#include <vector>

#include "base/status_macros.h"
#include "kernels/convert.h"
#include "kernels/cpu/parallel.h"
#include "kernels/encoder/router.h"

namespace ringattn::kernels {
namespace {

class CpuExpertOps final : public ExpertOps {
 public:
  CpuExpertOps(int threads, EncoderOps& ops, DType dtype)
      : threads_(threads), ops_(ops), dtype_(dtype), scratch_(threads) {}

  int TileRows(int64_t /*pairs*/, int /*experts*/) const override { return 1; }

  absl::Status Route(const void* logits, bool renormalize, const Routing& routing) override {
    cpu::ParallelFor(threads_, routing.rows, [&](int64_t row, int thread) {
      std::vector<float>& wide = scratch_[thread];
      wide.resize(routing.experts);
      ToFloat(dtype_, RowOf(logits, row, routing.experts), wide.data(), routing.experts);
      ChooseExperts(wide.data(), renormalize, routing, row);
    });
    std::vector<int32_t> next_slots(routing.experts);
    for (int64_t pair = 0; pair < routing.pairs(); ++pair) ++next_slots[routing.choices[pair]];
    std::exclusive_scan(next_slots.begin(), next_slots.end(), next_slots.begin(), 0);
    for (int64_t pair = 0; pair < routing.pairs(); ++pair) {
      const int32_t slot = routing.pair_slots[pair] = next_slots[routing.choices[pair]]++;
      routing.slot_rows[slot] = static_cast<int32_t>(pair / routing.active);
      routing.tile_experts[slot] = routing.choices[pair];
    }
    return absl::OkStatus();
  }

  absl::Status GroupedLinear(const Routing& routing, const GroupedLinearArgs& args) override {
    const int32_t* experts = routing.tile_experts;
    for (int64_t first = 0, end = 0; first < routing.slots(); first = end) {
      end = std::upper_bound(experts + first, experts + routing.slots(), experts[first]) - experts;
      RETURN_IF_ERROR(ops_.Linear(
          {.rows = end - first,
           .inputs = args.inputs,
           .outputs = args.outputs,
           .in = RowOf(args.in, first, args.inputs),
           .weight = RowOf(args.weights, int64_t{experts[first]} * args.outputs, args.inputs),
           .out = RowOf(args.out, first, args.outputs)}));
    }
    return absl::OkStatus();
  }

  absl::Status Combine(const Routing& routing, int width, const void* in, void* out) override {
    cpu::ParallelFor(threads_, routing.rows, [&](int64_t row, int thread) {
      scratch_[thread].assign(size_t{2} * width, 0);
      float* sum = scratch_[thread].data();
      float* term = sum + width;
      for (int64_t pair = row * routing.active; pair < (row + 1) * routing.active; ++pair) {
        ToFloat(dtype_, RowOf(in, routing.pair_slots[pair], width), term, width);
        const float share = routing.shares[pair];
        for (int i = 0; i < width; ++i) sum[i] += share * term[i];
      }
      FromFloat(dtype_, sum, RowOf(out, row, width), width);
    });
    return absl::OkStatus();
  }

 private:
  const void* RowOf(const void* tensor, int64_t row, int64_t width) const {
    return static_cast<const std::byte*>(tensor) + row * width * SizeOf(dtype_);
  }
  void* RowOf(void* tensor, int64_t row, int64_t width) const {
    return static_cast<std::byte*>(tensor) + row * width * SizeOf(dtype_);
  }

  const int threads_;
  EncoderOps& ops_;
  const DType dtype_;
  std::vector<std::vector<float>> scratch_;  // One for each thread.
};

}  // namespace

std::unique_ptr<ExpertOps> ExpertOps::Create(Device& device, EncoderOps& ops, DType dtype) {
#ifdef RINGATTN_CUDA
  if (device.info().kind == DeviceKind::kCuda) return CreateCudaExpertOps(device, dtype);
#endif
  return std::make_unique<CpuExpertOps>(device.info().processors, ops, dtype);
}

}  // namespace ringattn::kernels

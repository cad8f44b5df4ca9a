#include "kernels/encoder/hopper/products.h"

#include <cudaTypedefs.h>

#include <algorithm>
#include <bit>
#include <cmath>

#include "absl/strings/str_cat.h"
#include "kernels/arithmetic.h"
#include "kernels/cuda/runtime.h"

namespace ringattn::kernels::encoder_cuda {
namespace {

int RowBytes(const LinearArgs& args) { return args.inputs * (args.fp8() ? 1 : 2); }

bool Suits(const ProductVariant& variant, const LinearArgs& args) {
  const int columns = variant.tile.columns;
  if (variant.fp8 != args.fp8()) return false;
  if (args.out_scales != nullptr) return columns == kFp8OutColumns;
  return !args.rotate ||
         (std::has_single_bit<unsigned>(columns) && columns >= args.rotate->head_size);
}

// What one warp takes to finish a value, in clock cycles.
double FinishingCycles(const LinearArgs& args) {
  const double plain = args.fp8() ? 0.3 : 0.15;
  if (args.rotate) return plain + 0.6;
  if (!args.activation) return plain;
  return plain + (args.gated() ? 0.35 : 0.45) + (args.out_scales != nullptr ? 0.2 : 0);
}

// In clock cycles, as fitted to times on an H200. A panel takes the longest of its products, its
// loads and its share of a stage's barriers. Finishing is slower beside products, but hidden by
// them for every tile but the last.
double Estimate(const ProductTile& tile, const LinearArgs& args, int processors) {
  const int sides = tile.rows + tile.columns;
  const double products = tile.multipliers() * tile.columns * (tile.trades_registers() ? 2.1 : 2.0);
  const double panel = std::max({products, 1.43 * sides, 220.0 / tile.panels}) + 0.16 * sides;
  const int panels = RowBytes(args) / kPanelBytes;
  const double multiplying = panels * panel + 400;
  const double finishing = FinishingCycles(args) * tile.rows * tile.columns / tile.finishers;
  const int64_t tiles = CeilDiv(args.rows, tile.rows) * CeilDiv(args.outputs, tile.columns);
  const auto later_tiles = static_cast<double>(CeilDiv(tiles, processors) - 1);
  return multiplying + later_tiles * std::max(multiplying, 2 * finishing) + finishing;
}

// The widest tile suits every product.
const ProductVariant& Choose(std::span<const ProductVariant> variants, const LinearArgs& args,
                             int processors) {
  return *std::ranges::min_element(variants, {}, [&](const ProductVariant& variant) {
    return Suits(variant, args) ? Estimate(variant.tile, args, processors) : HUGE_VAL;
  });
}

// So many rows, in each of so many halves.
struct Extent {
  int64_t rows;
  int halves;
};

absl::Status Describe(CUtensorMap& map, const void* data, int row_bytes, Extent whole, Extent box,
                      int panels) {
  static const absl::StatusOr<void*> entry =
      cuda::DriverEntryPoint("cuTensorMapEncodeTiled", 12000);
  RETURN_IF_ERROR(entry.status());
  const auto wide = [](int64_t value) { return static_cast<cuuint64_t>(value); };
  const auto narrow = [](int64_t value) { return static_cast<cuuint32_t>(value); };
  const cuuint64_t sizes[] = {kPanelBytes, wide(whole.rows), wide(whole.halves),
                              wide(row_bytes / kPanelBytes)};
  const cuuint64_t strides[] = {wide(row_bytes), wide(whole.rows * row_bytes), kPanelBytes};
  const cuuint32_t box_sizes[] = {kPanelBytes, narrow(box.rows), narrow(box.halves),
                                  narrow(panels)};
  const cuuint32_t every_element[] = {1, 1, 1, 1};
  const CUresult result = reinterpret_cast<PFN_cuTensorMapEncodeTiled_v12000>(*entry)(
      &map, CU_TENSOR_MAP_DATA_TYPE_UINT8, 4, const_cast<void*>(data), sizes, strides, box_sizes,
      every_element, CU_TENSOR_MAP_INTERLEAVE_NONE, CU_TENSOR_MAP_SWIZZLE_128B,
      CU_TENSOR_MAP_L2_PROMOTION_L2_256B, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
  if (result == CUDA_SUCCESS) return absl::OkStatus();
  return absl::InternalError(absl::StrCat("TMA cannot read ", whole.rows, " rows of ", row_bytes,
                                          " bytes (driver error ", result, ")"));
}

absl::Status DescribeOperands(const ProductTile& tile, int cluster_size,
                              ProductArguments& arguments) {
  const LinearArgs& args = arguments.linear;
  RETURN_IF_ERROR(
      Describe(arguments.in, args.in, RowBytes(args), {args.rows, 1}, {tile.rows, 1}, tile.panels));
  const int halves = args.gated() ? 2 : 1;
  const int box_halves = std::max(halves, cluster_size);
  return Describe(arguments.weight, args.weight, RowBytes(args), {args.outputs / halves, halves},
                  {tile.columns / box_halves, box_halves / cluster_size}, tile.panels);
}

// A pair of blocks reads its weights once, which saves power, but it starts and ends more slowly.
// The gain has been measured only in 16 bits.
int ClusterSize(const ProductTile& tile, const LinearArgs& args, int processors) {
  constexpr int kFewestTurns = 4;
  const auto turns = [&](int size) {
    return CeilDiv(CeilDiv(args.rows, size * tile.rows) * CeilDiv(args.outputs, tile.columns),
                   processors / size);
  };
  return tile.may_pair() && !args.fp8() && turns(1) >= kFewestTurns && turns(2) == turns(1) ? 2 : 1;
}

int WarmBytes(const LinearArgs& args) {
  constexpr int64_t kMostRows = 4096;
  constexpr int64_t kMostBytes = 8 << 20;
  const int64_t bytes = int64_t{args.outputs} * RowBytes(args);
  return args.rows <= kMostRows && bytes <= kMostBytes ? static_cast<int>(bytes) : 0;
}

}  // namespace

absl::StatusOr<HopperProducts> HopperProducts::Create(Device& device, DType dtype) {
  cuda::Activate(device);
  std::vector<ProductVariant> variants = dtype == DType::kF16 ? F16Products() : Bf16Products();
  for (const ProductVariant& variant : variants) {
    RETURN_IF_CUDA_ERROR(cudaFuncSetAttribute(
        variant.kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, variant.shared_bytes));
  }
  return HopperProducts(device, std::move(variants));
}

bool HopperProducts::Takes(const LinearArgs& args) {
  return RowBytes(args) % kPanelBytes == 0 && args.outputs % 8 == 0;
}

bool HopperProducts::Finishes(const LinearArgs& args) {
  if (args.gated()) return args.outputs % 16 == 0;
  if (!args.rotate) return true;
  return args.rotate->head_size >= 16 && std::has_single_bit<unsigned>(args.rotate->head_size);
}

absl::Status HopperProducts::Run(const LinearArgs& args) const {
  if (args.rows == 0) return absl::OkStatus();
  const int processors = device_->info().processors;
  const ProductVariant& variant = Choose(variants_, args, processors);
  const ProductTile& tile = variant.tile;
  const int cluster_size = ClusterSize(tile, args, processors);
  ProductArguments arguments = {
      .linear = args,
      .panels = RowBytes(args) / kPanelBytes,
      .row_tiles = static_cast<int>(CeilDiv(args.rows, cluster_size * tile.rows)),
      .column_tiles = static_cast<int>(CeilDiv(args.outputs, tile.columns)),
      .warm_bytes = WarmBytes(args)};
  cuda::MakeCurrent(*device_);
  RETURN_IF_ERROR(DescribeOperands(tile, cluster_size, arguments));

  const int clusters =
      std::min(arguments.row_tiles * arguments.column_tiles, processors / cluster_size);
  const cuda::KernelLaunch launch = {.kernel = variant.kernel,
                                     .grid = dim3(clusters * cluster_size),
                                     .threads = tile.threads(),
                                     .shared_bytes = variant.shared_bytes,
                                     .cluster_size = cluster_size,
                                     .starts_early = true};
  return cuda::Launch(*device_, launch, arguments, "launching a product");
}

}  // namespace ringattn::kernels::encoder_cuda

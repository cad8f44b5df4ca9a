#include "kernels/encoder/library_products.h"

#include <algorithm>
#include <cmath>
#include <vector>

#include "base/status_macros.h"

namespace ringattn::kernels::encoder_cuda {
namespace {

constexpr int64_t kWorkspaceBytes = 32 << 20;  // What cuBLAS asks for on Hopper.

// Larger products fill the GPU with any algorithm, and would be slow to time.
constexpr int64_t kMostTimedRows = 1024;

}  // namespace

absl::StatusOr<LibraryProducts> LibraryProducts::Create(Device& device, DType dtype,
                                                        bool batch_invariant) {
  ASSIGN_OR_RETURN(Buffer workspace, device.Allocate(batch_invariant ? 0 : kWorkspaceBytes));
  return LibraryProducts(device, dtype, batch_invariant, std::move(workspace));
}

LibraryProducts::Kind LibraryProducts::KindOf(const cuda::Matmul& matmul) {
  return {matmul.depth, matmul.columns, matmul.bias != nullptr, matmul.accumulate, matmul.epilogue};
}

// An activation that the product applies itself saves writing and reading its widest tensor.
// cuBLASLt's GELU is the tanh form, within 5e-4 of the exact one, which only bf16's rounding hides.
// Its ReLU could turn the NaN of an overflow in f16 into 0.
bool LibraryProducts::Activates(const LinearArgs& args) const {
  return args.activation && args.activation != Activation::kSilu && !args.gated() &&
         dtype_ == DType::kBF16 && args.inputs % 8 == 0 && args.outputs % 8 == 0;
}

cuda::Matmul LibraryProducts::Describe(const LinearArgs& args) const {
  using enum cuda::Epilogue;
  const cuda::Epilogue activation = args.activation == Activation::kRelu ? kRelu : kGeluTanh;
  return {.dtype = dtype_,
          .rows = args.rows,
          .columns = args.outputs,
          .depth = args.inputs,
          .left = {args.in},
          .right = {args.weight},
          .right_transposed = true,
          .bias = args.bias,
          .out = {args.out},
          .accumulate = args.accumulate,
          .epilogue = Activates(args) ? activation : kNone};
}

absl::Status LibraryProducts::Tune(const LinearArgs& args) {
  cuda::Matmul matmul = Describe(args);
  if (batch_invariant_ || chosen_.contains(KindOf(matmul))) return absl::OkStatus();
  const int64_t values = kMostTimedRows * args.inputs;
  const absl::StatusOr<Buffer> in = device_->Allocate(values * SizeOf(dtype_));
  const absl::StatusOr<Buffer> out =
      device_->Allocate(kMostTimedRows * args.outputs * SizeOf(dtype_));
  if (!in.ok() || !out.ok()) return absl::OkStatus();  // The model can run without.
  RETURN_IF_ERROR(device_->FillNormal(in->data(), dtype_, values, /*seed=*/1));
  matmul.left = {in->data()};
  matmul.out = {out->data()};
  for (matmul.rows = 16; matmul.rows <= kMostTimedRows; matmul.rows *= 2) {
    ASSIGN_OR_RETURN(chosen_[KindOf(matmul)][matmul.rows], Fastest(matmul));
  }
  return absl::OkStatus();
}

// The start of the product's result.
absl::StatusOr<std::vector<std::byte>> LibraryProducts::Sample(const cuda::Matmul& matmul,
                                                               const cuda::Algorithm& algorithm) {
  constexpr int64_t kMostBytes = 256 << 10;
  const int64_t bytes = matmul.rows * matmul.columns * SizeOf(dtype_);
  RETURN_IF_ERROR(device_->Fill(matmul.out.data, 0, bytes));
  RETURN_IF_ERROR(cuda::Multiply(*device_, matmul, workspace_, &algorithm));
  std::vector<std::byte> sample(std::min(bytes, kMostBytes));
  RETURN_IF_ERROR(device_->Download(sample.data(), matmul.out.data, std::ssize(sample)));
  return sample;
}

// Only candidates that give the very bits of cuBLASLt's first choice take part, so that a result
// owes nothing to a timing. A later one must win clearly.
absl::StatusOr<cuda::Algorithm> LibraryProducts::Fastest(const cuda::Matmul& matmul) {
  constexpr int kCandidates = 4;
  constexpr int kRuns = 4;
  constexpr double kClearWin = 0.9;
  ASSIGN_OR_RETURN(const std::vector<cuda::Algorithm> candidates,
                   cuda::AlgorithmsFor(*device_, matmul, workspace_.size(), kCandidates));
  ASSIGN_OR_RETURN(const auto start, device_->CreateEvent());
  ASSIGN_OR_RETURN(const auto end, device_->CreateEvent());
  cuda::Algorithm best = candidates.front();
  double best_ms = INFINITY;
  std::vector<std::byte> wanted;
  for (const cuda::Algorithm& candidate : candidates) {
    ASSIGN_OR_RETURN(const std::vector<std::byte> sample, Sample(matmul, candidate));
    if (wanted.empty()) wanted = sample;
    if (sample != wanted) continue;
    RETURN_IF_ERROR(start->Record());
    for (int run = 0; run < kRuns; ++run) {
      RETURN_IF_ERROR(cuda::Multiply(*device_, matmul, workspace_, &candidate));
    }
    RETURN_IF_ERROR(end->Record());
    ASSIGN_OR_RETURN(const double ms, end->MillisecondsSince(*start));
    if (ms >= kClearWin * best_ms) continue;
    best = candidate;
    best_ms = ms;
  }
  return best;
}

absl::Status LibraryProducts::Run(const LinearArgs& args) {
  const cuda::Matmul matmul = Describe(args);
  std::map<int64_t, cuda::Algorithm>& by_rows = chosen_[KindOf(matmul)];
  if (batch_invariant_ && by_rows.empty()) {
    cuda::Matmul typical = matmul;
    typical.rows = 4096;
    ASSIGN_OR_RETURN(const std::vector<cuda::Algorithm> found,
                     cuda::AlgorithmsFor(*device_, typical, 0, 1, /*may_split=*/false));
    by_rows[INT64_MAX] = found.front();
  }
  if (const auto chosen = by_rows.lower_bound(args.rows); chosen != by_rows.end()) {
    absl::Status status = cuda::Multiply(*device_, matmul, workspace_, &chosen->second);
    if (batch_invariant_ || !absl::IsUnimplemented(status)) return status;
  }
  return cuda::Multiply(*device_, matmul, workspace_);
}

}  // namespace ringattn::kernels::encoder_cuda

#include "kernels/cudnn/attention.h"

#include <algorithm>
#include <optional>
#include <utility>

#include "kernels/cuda/runtime.h"
#include "kernels/cudnn/plans.h"

namespace ringattn::kernels::cudnn {
namespace {

// A dense piece needs a plan for its very lengths, which only a long and round one may repay.
bool IsWorthADensePlan(const Piece& piece) {
  constexpr int32_t kFewestRows = 4096;
  constexpr int32_t kTileRows = 256;
  return std::min(piece.queries, piece.keys) >= kFewestRows && piece.queries % kTileRows == 0 &&
         piece.keys % kTileRows == 0;
}

// cuDNN rounds its results to 16 bits. Those that are still to be merged are asked for in f16,
// which has three more bits than bf16. Pieces with extreme values are then done again, in bf16.
struct CallShapes {
  Shape all;
  std::optional<Shape> extreme;
};

CallShapes ShapesOf(const AttentionProblem& problem, const CallSchedule& calls, const Call& call,
                    const RowStrides& strides) {
  const Shape ragged = {.variant = {.dtype = problem.dtype,
                                    .out_dtype = problem.dtype,
                                    .form = call.causal ? Form::kRaggedCausal : Form::kRagged,
                                    .head_size = problem.head_size,
                                    .v_head_size = problem.v_head_size},
                        .heads = problem.heads,
                        .kv_heads = problem.kv_heads(),
                        .pieces = call.most_pieces,
                        .most_queries = call.most_queries,
                        .most_keys = call.most_keys,
                        .strides = strides};
  CallShapes shapes = {ragged};
  const Piece& first = calls.pieces[call.first_piece];
  if (call.piece_count == 1 && !call.causal && IsWorthADensePlan(first)) {
    shapes.all.variant.form = Form::kDense;
    shapes.all.most_queries = first.queries;
    shapes.all.most_keys = first.keys;
  }
  if (call.run_count > 0 && problem.dtype == DType::kBF16) {
    shapes.all.variant.out_dtype = DType::kF16;
    shapes.extreme = ragged;
  }
  return shapes;
}

absl::Status TryVariants(Device& device, const AttentionProblem& problem,
                         const CallSchedule& calls) {
  for (const std::vector<Call>& step : calls.steps) {
    for (const Call& call : step) {
      const CallShapes shapes = ShapesOf(problem, calls, call, /*strides=*/{});
      RETURN_IF_ERROR(TryVariant(device, shapes.all.variant));
      if (shapes.extreme) RETURN_IF_ERROR(TryVariant(device, shapes.extreme->variant));
    }
  }
  return absl::OkStatus();
}

// With tensors that begin at `piece`.
Arguments From(const Piece& piece, int32_t first_lse_row, const RowStrides& strides,
               Arguments arguments) {
  const auto skip = [&](Tensor tensor, int64_t rows, DType dtype = DType::kF16) {
    arguments.tensors[tensor] = static_cast<const std::byte*>(arguments.tensors[tensor]) +
                                rows * strides[tensor] * SizeOf(dtype);
  };
  for (const Tensor tensor : {kQ, kOut}) skip(tensor, piece.query_row);
  for (const Tensor tensor : {kK, kV}) skip(tensor, piece.key_row);
  skip(kLse, piece.query_row - first_lse_row, DType::kF32);
  return arguments;
}

class CudnnKernel final : public BlockKernel {
 public:
  CudnnKernel(Device& device, AttentionProblem problem, CallSchedule calls)
      : device_(device), problem_(std::move(problem)), calls_(std::move(calls)) {}

  absl::Status Prepare() {
    RETURN_IF_ERROR(TryVariants(device_, problem_, calls_));
    const int64_t lse_bytes = int64_t{calls_.rows} * problem_.heads * SizeOf(DType::kF32);
    ASSIGN_OR_RETURN(pieces_, device_.AllocateFrom<Piece>(calls_.pieces));
    ASSIGN_OR_RETURN(runs_, device_.AllocateFrom<MergeRun>(calls_.runs));
    ASSIGN_OR_RETURN(batch_, device_.AllocateWorkspace(sizeof(Batch)));
    ASSIGN_OR_RETURN(workspace_, device_.AllocateWorkspace(kWorkspaceBytes));
    ASSIGN_OR_RETURN(part_lse_, device_.AllocateWorkspace(lse_bytes));
    if (!calls_.merges()) return absl::OkStatus();
    ASSIGN_OR_RETURN(state_, device_.AllocateWorkspace(lse_bytes * problem_.v_head_size));
    ASSIGN_OR_RETURN(state_lse_, device_.AllocateWorkspace(lse_bytes));
    return absl::OkStatus();
  }

  absl::Status Run(int step, const Operands& operands) override {
    if (step == 0 && calls_.blind_runs > 0) {
      RETURN_IF_CUDA_ERROR(WriteBlanks(MergeOf(0, calls_.blind_runs, calls_.rows, operands),
                                       cuda::Activate(device_)));
    }
    for (const Call& call : calls_.steps[step]) RETURN_IF_ERROR(RunCall(call, operands));
    return absl::OkStatus();
  }

 private:
  absl::Status RunCall(const Call& call, const Operands& operands) {
    cudaStream_t stream = cuda::Activate(device_);
    const RowStrides strides = {operands.q.stride, operands.k.stride, operands.v.stride,
                                operands.out.stride, problem_.heads};
    const CallShapes shapes = ShapesOf(problem_, calls_, call, strides);
    const List<Piece> pieces = {pieces_.data<Piece>() + call.first_piece, call.piece_count};
    const bool writes_lse = call.run_count == 0 && operands.lse != nullptr;
    auto* batch = batch_.data<Batch>();
    Arguments arguments = {
        .tensors = {operands.q.data, operands.k.data, operands.v.data, operands.out.data,
                    writes_lse ? operands.lse : part_lse_.data<float>()},
        .offsets = &batch->offsets,
        .lengths = &batch->all,
        .workspace = workspace_.data(),
        .scale = problem_.scale};

    const int32_t first_lse_row = writes_lse ? 0 : calls_.first_row;
    RETURN_IF_CUDA_ERROR(DescribeBatch(pieces, strides, first_lse_row, batch, stream));
    RETURN_IF_ERROR(
        RunPlan(device_, shapes.all,
                shapes.all.variant.form == Form::kDense
                    ? From(calls_.pieces[call.first_piece], first_lse_row, strides, arguments)
                    : arguments));
    if (shapes.extreme) {
      RETURN_IF_CUDA_ERROR(FindExtremePieces(
          {pieces, call.most_keys, operands.v, problem_.kv_heads(), problem_.v_head_size, batch},
          stream));
      arguments.lengths = &batch->extreme;
      RETURN_IF_ERROR(RunPlan(device_, *shapes.extreme, arguments));
    }
    if (call.run_count == 0) return absl::OkStatus();
    return cuda::ToStatus(
        MergeResults(MergeOf(call.first_run, call.run_count, call.most_queries, operands), stream),
        "merging cuDNN's results");
  }

  Merge MergeOf(int32_t first_run, int32_t runs, int32_t most_rows, const Operands& operands) {
    return {.runs = {runs_.data<MergeRun>() + first_run, runs},
            .most_rows = most_rows,
            .dtype = problem_.dtype,
            .heads = problem_.heads,
            .size = problem_.v_head_size,
            .batch = batch_.data<Batch>(),
            .out = operands.out,
            .lse = operands.lse,
            .first_row = calls_.first_row,
            .part_lse = part_lse_.data<float>(),
            .state = state_.data<float>(),
            .state_lse = state_lse_.data<float>()};
  }

  Device& device_;
  const AttentionProblem problem_;
  const CallSchedule calls_;
  Buffer pieces_, runs_, batch_, workspace_, part_lse_, state_, state_lse_;
};

}  // namespace

bool Takes(Device& device, const AttentionProblem& problem, const BlockSchedule& schedule) {
  if (!FitsCalls(problem)) return false;
  if (problem.heads == 0) return true;
  return TryVariants(device, problem, CutIntoCalls(schedule, problem.mask.right == 0)).ok();
}

absl::StatusOr<std::unique_ptr<BlockKernel>> PrepareAttention(Device& device,
                                                              const AttentionProblem& problem,
                                                              const BlockSchedule& schedule) {
  if (!FitsCalls(problem)) {
    return absl::InvalidArgumentError("the cudnn kernel does not take this attention");
  }
  auto kernel = std::make_unique<CudnnKernel>(device, problem,
                                              CutIntoCalls(schedule, problem.mask.right == 0));
  RETURN_IF_ERROR(kernel->Prepare());
  return kernel;
}

}  // namespace ringattn::kernels::cudnn

// A call is all that a worker does for a batch: it plans, uploads the ids, runs the layers and
// pools.
#include <cmath>

#include "absl/strings/str_cat.h"
#include "base/status_macros.h"
#include "worker/bench/bench.h"
#include "worker/bench/timing.h"

namespace ringattn::worker {
namespace {

// Two runs of a real model that round differently stay well within this. 8-bit attention and FP8
// products may each add a tolerance of their own.
double SampleTolerance(const encoder::ModelInfo& info, bool sage) {
  const DType dtype = info.dtype;
  const double rounding = dtype == DType::kF32 ? 1e-4 : dtype == DType::kF16 ? 1e-2 : 8e-2;
  return rounding + (sage ? 6e-2 : 0) + (info.fp8 ? 0.4 : 0);
}

// Scattered over the vocabulary, and the same whichever rank holds the token.
std::vector<int32_t> RandomIds(const encoder::ModelInfo& info, std::span<const TokenRange> shard) {
  std::vector<int32_t> ids;
  for (const TokenRange& range : shard) {
    for (int64_t i = range.position; i < range.position + range.length; ++i) {
      const uint64_t hash = static_cast<uint64_t>((range.sequence << 32) + i) * 0x9E3779B97F4A7C15U;
      ids.push_back(static_cast<int32_t>((hash >> 32) % info.vocab_size));
    }
  }
  return ids;
}

absl::StatusOr<std::vector<float>> Finish(encoder::Pass& pass) {
  for (int layer = 0; layer < pass.layers(); ++layer) RETURN_IF_ERROR(pass.Advance());
  return pass.Pool();
}

// Compares the last sequence's embedding with that of the same sequence alone, on this rank alone,
// always exact, and on a GPU with the kernel that comes after the `timed` one, unless the model
// is batch-invariant.
absl::StatusOr<double> SampleError(encoder::Model& model, const encoder::PassOptions& options,
                                   const kernels::DeviceInfo& device, KernelKind timed,
                                   std::span<const float> pooled) {
  const std::vector<KernelKind> kinds = kernels::KernelsFor(device);
  KernelKind other = *std::ranges::next(std::ranges::find(kinds, timed), 1, kinds.end() - 1);
  if (model.info().batch_invariant) other = timed;
  const TokenRange last = {.sequence = std::ssize(options.lengths) - 1,
                           .length = options.lengths.back()};
  const encoder::PassOptions alone = {
      .lengths = {last.length}, .pooling = options.pooling, .kernel = other};
  ASSIGN_OR_RETURN(const auto pass, model.Start({}, alone, RandomIds(model.info(), {&last, 1})));
  ASSIGN_OR_RETURN(const std::vector<float> want, Finish(*pass));

  const std::span<const float> got = pooled.last(want.size());
  double difference = 0;
  double size = 0;
  for (size_t i = 0; i < want.size(); ++i) {
    difference += std::pow(got[i] - want[i], 2);
    size += std::pow(want[i], 2);
  }
  const double error = difference == 0 ? 0 : std::sqrt(difference / size);
  const double tolerance = SampleTolerance(model.info(), options.sage.has_value());
  if (error <= tolerance) return error;
  return absl::InternalError(
      absl::StrCat("the last embedding has a relative error of ", error, ", above ", tolerance));
}

// The query-key pairs that one head sees for the shard's queries.
double CountPairs(const AttentionSpec& attention, std::span<const int64_t> lengths,
                  std::span<const TokenRange> shard) {
  Window reach = attention.window.value_or(Window{kMaxLength, kMaxLength});
  if (attention.causal) reach.right = 0;
  double pairs = 0;
  for (const TokenRange& range : shard) {
    const int64_t last = lengths[range.sequence] - 1;
    for (int64_t i = range.position; i < range.position + range.length; ++i) {
      pairs += std::min(i, reach.left) + 1 + std::min(last - i, reach.right);
    }
  }
  return pairs;
}

double Flops(const encoder::ModelInfo& info, std::span<const int64_t> lengths,
             std::span<const TokenRange> shard) {
  double flops = 2.0 * info.layer_weights * internal::CountRows(shard);
  for (const auto& [attention, layers] : info.layer_kinds) {
    flops +=
        4 * CountPairs(attention, lengths, shard) * attention.heads * attention.head_size * layers;
  }
  return flops;
}

// Ids take host memory, so a batch that cannot run is refused before they are made.
absl::StatusOr<std::vector<TokenRange>> CheckedShard(const kernels::Device& device,
                                                     const encoder::ModelInfo& info,
                                                     const encoder::PassOptions& options,
                                                     int rank) {
  RETURN_IF_ERROR(encoder::CheckLengths(info, options.lengths));
  std::vector<TokenRange> shard = internal::ShardOf(options.lengths, options.layout, rank);
  const int64_t most = device.memory_budget() / info.bytes_per_token;
  if (internal::CountRows(shard) <= most) return shard;
  return absl::ResourceExhaustedError(absl::StrCat("a rank would hold ", internal::CountRows(shard),
                                                   " tokens, but has memory for under ", most));
}

}  // namespace

absl::StatusOr<BenchTimes> BenchEncode(kernels::Device& device, const internal::Group& group,
                                       encoder::Model& model, const encoder::PassOptions& options,
                                       double seconds) {
  const auto shard = CheckedShard(device, model.info(), options, group.rank);
  RETURN_IF_ERROR(AgreeToGoOn(device, group, shard.status()));
  const std::vector<int32_t> ids = RandomIds(model.info(), *shard);
  RETURN_IF_ERROR(AgreeToGoOn(device, group, model.Start(group, options, ids).status()));

  std::vector<float> pooled;
  KernelKind kernel = KernelKind::kAuto;
  const auto encode = [&]() -> absl::Status {
    ASSIGN_OR_RETURN(const auto pass, model.Start(group, options, ids));
    kernel = pass->kernel();
    ASSIGN_OR_RETURN(pooled, Finish(*pass));
    return absl::OkStatus();
  };
  ASSIGN_OR_RETURN(BenchTimes times, TimeCalls(device, group, seconds, encode));

  const absl::StatusOr<double> error = SampleError(model, options, device.info(), kernel, pooled);
  RETURN_IF_ERROR(AgreeToGoOn(device, group, error.status()));
  times.error = *error;
  times.kernel = kernel;
  times.flops = Flops(model.info(), options.lengths, *shard);
  return times;
}

}  // namespace ringattn::worker

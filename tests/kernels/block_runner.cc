#include "tests/kernels/block_runner.h"

#include <cmath>

#include "base/status_macros.h"
#include "kernels/convert.h"
#include "kernels/tiles.h"

namespace ringattn::test {
namespace {

using kernels::Buffer;

absl::StatusOr<Buffer> Store(kernels::Device& device, DType dtype,
                             const std::vector<float>& values) {
  std::vector<char> bytes(values.size() * SizeOf(dtype));
  kernels::FromFloat(dtype, values.data(), bytes.data(), std::ssize(values));
  return device.AllocateFrom<char>(bytes);
}

absl::StatusOr<std::vector<float>> Fetch(kernels::Device& device, DType dtype, const Buffer& from) {
  std::vector<char> bytes(from.size());
  RETURN_IF_ERROR(device.Download(bytes.data(), from.data(), from.size()));
  std::vector<float> values(from.size() / SizeOf(dtype));
  kernels::ToFloat(dtype, bytes.data(), values.data(), std::ssize(values));
  return values;
}

kernels::AttentionProblem ProblemOf(const AttentionSpec& spec) {
  kernels::AttentionProblem problem{
      .dtype = spec.dtype,
      .heads = spec.heads,
      .heads_per_kv_head = spec.heads / spec.kv_heads,
      .head_size = spec.head_size,
      .v_head_size = spec.v_head_size,
      .scale = 1 / (std::sqrt(1.0F * spec.head_size) * spec.q_scaling),
      .softcap = spec.softcap};
  if (spec.window) {
    problem.mask = {static_cast<int32_t>(spec.window->left),
                    static_cast<int32_t>(spec.window->right)};
  }
  if (spec.causal) problem.mask.right = 0;
  if (!spec.alibi_slopes.empty()) problem.bias = {kernels::BiasKind::kAlibi, spec.alibi_slopes};
  if (spec.dense_bias) {
    problem.bias = {.kind = kernels::BiasKind::kDense,
                    .dense_dtype = spec.dense_bias->dtype,
                    .dense_queries = spec.dense_bias->queries,
                    .dense_keys = spec.dense_bias->keys};
  }
  if (const auto& mask = spec.block_mask) {
    problem.block_mask = {mask->block_size, mask->heads, static_cast<int32_t>(mask->query_blocks),
                          static_cast<int32_t>(mask->key_blocks)};
  }
  return problem;
}

// Each step gets an early and a late run of keys, as a zigzag shard has.
kernels::BlockSchedule ScheduleOf(const AttentionSpec& spec, int steps) {
  kernels::BlockSchedule schedule;
  schedule.steps.resize(steps);
  int32_t query_row = 0;
  int32_t key_row = 0;
  for (int32_t i = 0; i < std::ssize(spec.lengths); ++i) {
    const auto queries = static_cast<int32_t>(spec.lengths[i]);
    const auto keys = static_cast<int32_t>(spec.kv_lengths[i]);
    const kernels::QuerySegment all = {query_row, queries, 0, keys - queries};
    // So that some queries start inside a block.
    const int32_t early = spec.block_mask && steps > 1 ? queries / 3 : 0;
    const auto first = static_cast<int32_t>(schedule.queries.size());
    if (early > 0) schedule.queries.push_back({all.row, early, 0, all.position});
    schedule.queries.push_back(all.From(early));
    const auto run = [&](int part) {
      const int32_t begin = keys * part / (2 * steps);
      return kernels::KeySegment{key_row + begin, keys * (part + 1) / (2 * steps) - begin, begin};
    };
    for (int step = 0; step < steps; ++step) {
      for (int32_t segment = first; segment < std::ssize(schedule.queries); ++segment) {
        schedule.steps[step].push_back({segment, {run(step), run(2 * steps - 1 - step)}});
      }
    }
    query_row += queries;
    key_row += keys;
  }
  return schedule;
}

// The same work in one step, in which copy s of the queries takes the keys of step s.
kernels::BlockSchedule SideBySide(const kernels::BlockSchedule& steps, int32_t query_rows) {
  kernels::BlockSchedule schedule = {.steps = {{}}};
  for (int32_t step = 0; step < std::ssize(steps.steps); ++step) {
    for (const kernels::Block& block : steps.steps[step]) {
      schedule.steps[0].push_back({static_cast<int32_t>(schedule.queries.size()), block.keys});
      schedule.queries.push_back(steps.queries[block.queries]);
      schedule.queries.back().row += step * query_rows;
    }
  }
  return schedule;
}

absl::Status RunAndMerge(kernels::Device& device, KernelKind kind,
                         kernels::AttentionProblem problem, const kernels::BlockSchedule& steps,
                         const Inputs& inputs, kernels::Operands operands) {
  const auto parts = static_cast<int>(steps.steps.size());
  const auto rows = static_cast<int32_t>(std::ssize(inputs.q) / operands.q.stride);
  std::vector<float> copies;
  for (int part = 0; part < parts; ++part)
    copies.insert(copies.end(), inputs.q.begin(), inputs.q.end());
  const auto blank = [&](int64_t size) {
    return Store(device, DType::kF32, std::vector(size * parts * rows * problem.heads, NAN));
  };
  ASSIGN_OR_RETURN(const Buffer q, Store(device, problem.dtype, copies));
  ASSIGN_OR_RETURN(const Buffer out, blank(problem.v_head_size));
  ASSIGN_OR_RETURN(const Buffer lse, blank(1));
  const kernels::PartialResults merge = {.parts = parts,
                                         .rows = rows,
                                         .heads = problem.heads,
                                         .part_out = out.data<float>(),
                                         .part_lse = lse.data<float>(),
                                         .part_size = problem.v_head_size,
                                         .dtype = problem.dtype,
                                         .out = operands.out.data,
                                         .lse = operands.lse,
                                         .size = problem.v_head_size};
  problem.f32_out = true;
  operands.q.data = q.data();
  operands.out.data = out.data();
  operands.lse = lse.data<float>();
  ASSIGN_OR_RETURN(const auto kernel,
                   device.PrepareAttention(kind, problem, SideBySide(steps, rows)));
  RETURN_IF_ERROR(kernel->Run(0, operands));
  return device.Merge(merge);
}

}  // namespace

absl::StatusOr<Computed> RunBlocks(kernels::Device& device, KernelKind kind,
                                   const AttentionSpec& spec, const Inputs& inputs, int steps,
                                   bool apart, double share) {
  const int64_t rows = std::ssize(inputs.q) / spec.head_size;
  const kernels::AttentionProblem problem = ProblemOf(spec);
  ASSIGN_OR_RETURN(const Buffer q, Store(device, spec.dtype, inputs.q));
  ASSIGN_OR_RETURN(const Buffer k, Store(device, spec.dtype, inputs.k));
  ASSIGN_OR_RETURN(const Buffer v, Store(device, spec.dtype, inputs.v));
  ASSIGN_OR_RETURN(const Buffer bias, Store(device, problem.bias.dense_dtype, inputs.dense_bias));
  ASSIGN_OR_RETURN(const Buffer out,
                   Store(device, spec.dtype, std::vector(rows * spec.v_head_size, NAN)));
  ASSIGN_OR_RETURN(const Buffer lse, Store(device, DType::kF32, std::vector(rows, NAN)));
  ASSIGN_OR_RETURN(
      const Buffer kept,
      device.AllocateFrom<uint8_t>(spec.block_mask ? *spec.block_mask->kept : inputs.block_mask));
  const int64_t key_stride = spec.kv_heads * spec.head_size;
  const kernels::Operands operands{.q = {q.data(), spec.heads * spec.head_size},
                                   .k = {k.data(), key_stride},
                                   .v = {v.data(), spec.kv_heads * spec.v_head_size},
                                   .key_rows = std::ssize(inputs.k) / key_stride,
                                   .out = {out.data(), spec.heads * spec.v_head_size},
                                   .lse = lse.data<float>(),
                                   .dense_bias = bias.data(),
                                   .block_mask = kept.data<uint8_t>()};

  const kernels::BlockSchedule schedule = ScheduleOf(spec, steps);
  if (apart) {
    RETURN_IF_ERROR(RunAndMerge(device, kind, problem, schedule, inputs, operands));
  } else {
    const int64_t before = device.allocated_bytes();
    ASSIGN_OR_RETURN(const auto kernel, device.PrepareAttention(kind, problem, schedule));
    if (device.allocated_bytes() - before > kernels::KernelWorkspaceBytes(problem, schedule)) {
      return absl::InternalError("the kernel took more than KernelWorkspaceBytes");
    }
    for (int step = 0; step < steps; ++step) RETURN_IF_ERROR(kernel->Run(step, operands));
    // The second pass must not see what the first left behind.
    RETURN_IF_ERROR(device.Fill(out.data(), 0xFF, out.size()));
    for (int step = 0; step < steps; ++step) {
      for (const kernels::StepPart& part : kernel->Parts(step, share)) {
        RETURN_IF_ERROR(kernel->RunPart(step, part, operands));
      }
    }
  }

  Computed computed;
  ASSIGN_OR_RETURN(computed.out, Fetch(device, spec.dtype, out));
  ASSIGN_OR_RETURN(computed.lse, Fetch(device, DType::kF32, lse));
  return computed;
}

}  // namespace ringattn::test

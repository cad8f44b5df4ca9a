#include "ringattn/executor.h"

#include <algorithm>
#include <optional>
#include <utility>

#include "absl/strings/str_cat.h"
#include "base/status_macros.h"
#include "kernels/dispatch.h"
#include "ringattn/all_to_all.h"
#include "ringattn/exchange.h"
#include "ringattn/paced_kernel.h"
#include "ringattn/plan/kept_blocks.h"
#include "ringattn/plan/sage_policy.h"
#include "ringattn/quantization.h"
#include "ringattn/staging.h"
#include "ringattn/timeline.h"

namespace ringattn::internal {
namespace {

using kernels::Operands;

// In one exchange of the ring: K and V for each transfer, or a summary for each position.
int64_t MostRingMessages(const Assignment& job) {
  size_t most = job.mesh().ring_size;
  for (const PlanStep& step : job.plan.steps) {
    most = std::max({most, 2 * step.sends.size(), 2 * step.receives.size()});
  }
  return static_cast<int64_t>(most);
}

bool OnSideQueue(int chunk) { return chunk % 2 == 1; }

// The kernel's tables are by place in the layout's order of heads.
kernels::AttentionProblem ProblemOf(const Assignment& job, HeadRange heads) {
  kernels::AttentionProblem problem = MakeProblem(job.spec, job.format, heads);
  if (job.layout.head_order.empty()) return problem;
  const std::vector<float> by_head = problem.bias.table;
  const int64_t width = std::ssize(by_head) / job.spec->heads;
  for (auto to = problem.bias.table.begin(); const int head : job.layout.head_order) {
    to = std::copy_n(by_head.begin() + head * width, width, to);
  }
  return problem;
}

class RingExecutor final : public Executor {
 public:
  RingExecutor(kernels::Device& device, Assignment job, Exchange exchange, kernels::Buffer scratch,
               KernelKind kind)
      : device_(device),
        job_(std::move(job)),
        kv_heads_(HeadsOfGroup(job_.spec, job_.layout, job_.group).kv.count),
        exchange_(std::move(exchange)),
        scratch_(std::move(scratch)),
        kind_(kind) {}

  absl::Status Prepare() {
    RETURN_IF_ERROR(UploadBlockMask());
    const std::vector<HeadChunk> chunks = ChunksOfGroup(job_.spec, job_.layout, job_.group);
    for (const HeadChunk& heads : chunks) {
      const kernels::AttentionProblem problem = ProblemOf(job_, heads.query);
      ASSIGN_OR_RETURN(kind_, kernels::ChooseKernel(device_, problem, job_.plan.schedule, kind_));
    }
    for (const HeadChunk& heads : chunks) RETURN_IF_ERROR(PrepareChunk(heads));
    if (job_.mesh().head_groups == 1) return absl::OkStatus();
    all_to_all_.emplace(device_, job_, exchange_, scratch_);
    exchange_.ReserveMessages(all_to_all_->MostMessages());
    return job_.ring_share ? all_to_all_->SendToSelf() : absl::OkStatus();
  }

  absl::Status Run(const AttentionTensors& given) override {
    ASSIGN_OR_RETURN(AttentionTensors tensors, CheckTensors(job_, given));
    if (job_.spec.kept_blocks()) tensors.block_mask = block_mask_.data<uint8_t>();
    const NvtxRange range("ringattn pass");
    absl::Status status = all_to_all_ ? RunAllToAll(tensors) : RunInPlace(tensors);
    if (!status.ok()) exchange_.Abandon();
    return status;
  }

  KernelKind kernel() const override { return kind_; }

  void Observe(Timeline* timeline) override {
    timeline_ = timeline;
    if (exchange_.transport() != nullptr) exchange_.transport()->Observe(timeline);
  }

 private:
  struct Chunk {
    std::unique_ptr<kernels::BlockKernel> kernel;  // Null with no query or no head.
    std::optional<Quantization> quantization;      // In 8 bits, unless there is no head.
  };

  // The ring. While the kernel reads one ping-pong buffer, the next step's keys fill the other.
  absl::Status RunRing(Chunk& chunk, Operands own) {
    if (chunk.quantization) RETURN_IF_ERROR(Quantize(*chunk.quantization, own));
    const int steps = static_cast<int>(job_.plan.steps.size());
    for (int step = 0; step < steps; ++step) {
      Enter(step);
      const Operands held = step == 0 ? own : WithReceivedKeys(own, step);
      if (step + 1 < steps) RETURN_IF_ERROR(StartTransfer(step + 1, own, held));
      RETURN_IF_ERROR(Compute(chunk, step, held));
      if (step + 1 < steps) RETURN_IF_ERROR(exchange_.Finish());
    }
    Enter(kAllToAllStep);
    return absl::OkStatus();
  }

  absl::Status RunInPlace(const AttentionTensors& tensors) {
    Enter(kAllToAllStep);
    Staging staging(device_, job_, scratch_);
    ASSIGN_OR_RETURN(const Operands own, staging.Before(tensors));
    RETURN_IF_ERROR(RunRing(chunks_[0], own));
    return staging.After(tensors);
  }

  absl::Status RunAllToAll(const AttentionTensors& tensors) {
    Enter(kAllToAllStep);
    RETURN_IF_ERROR(all_to_all_->Pack(tensors));
    all_to_all_->AddInputs(0);
    RETURN_IF_ERROR(exchange_.Start());
    RETURN_IF_ERROR(exchange_.Finish());
    RETURN_IF_ERROR(device_.Fork());
    absl::Status status = RunChunks(tensors);
    status.Update(device_.Join());
    RETURN_IF_ERROR(status);
    RETURN_IF_ERROR(exchange_.Finish());
    return all_to_all_->Unpack(tensors);
  }

  // While one chunk of heads computes, the next one arrives and an earlier one leaves. Chunks take
  // turns on two queues, so that each starts on the processors that the one before has finished
  // with. An exchange follows its own queue alone, so it carries results from two turns back.
  absl::Status RunChunks(const AttentionTensors& tensors) {
    const int chunks = static_cast<int>(chunks_.size());
    for (int turn = 0; turn < chunks + 2; ++turn) {
      device_.UseSideQueue(OnSideQueue(turn));
      RETURN_IF_ERROR(exchange_.Finish());
      if (turn + 1 < chunks) all_to_all_->AddInputs(turn + 1);
      if (turn >= 2) all_to_all_->AddResults(turn - 2);
      RETURN_IF_ERROR(exchange_.Start());
      if (turn >= chunks) continue;
      if (timeline_ != nullptr) timeline_->set_chunk(turn);
      RETURN_IF_ERROR(RunRing(chunks_[turn], all_to_all_->OperandsOf(turn, tensors)));
    }
    return absl::OkStatus();
  }

  absl::Status UploadBlockMask() {
    if (job_.space.block_mask_bytes == 0) return absl::OkStatus();
    ASSIGN_OR_RETURN(block_mask_, device_.Allocate(job_.space.block_mask_bytes));
    for (int place = 0; place < job_.spec->block_mask->heads; ++place) {
      const std::vector<uint8_t> kept = job_.spec.kept_blocks()->Unpack(job_.layout.HeadAt(place));
      RETURN_IF_ERROR(
          device_.Upload(block_mask_.data() + place * kept.size(), kept.data(), std::ssize(kept)));
    }
    return absl::OkStatus();
  }

  absl::Status PrepareChunk(const HeadChunk& heads) {
    const int index = static_cast<int>(chunks_.size());
    Chunk& chunk = chunks_.emplace_back();
    if (heads.query.count == 0) return absl::OkStatus();
    const kernels::AttentionProblem problem = ProblemOf(job_, heads.query);
    if (job_.spec->sage) {
      ASSIGN_OR_RETURN(
          std::unique_ptr<kernels::Quantizer> quantizer,
          device_.PrepareQuantizer(kind_, problem,
                                   MakeQuantizerJob(job_.spec, job_.layout, job_.position)));
      chunk.quantization.emplace(job_, exchange_, scratch_, index, heads.kv.count,
                                 std::move(quantizer));
    }
    if (job_.plan.query_rows == 0) return absl::OkStatus();
    ASSIGN_OR_RETURN(chunk.kernel, PreparePacedAttention(device_, exchange_.pacer(), kind_, problem,
                                                         job_.plan.schedule, OnSideQueue(index),
                                                         job_.spec.kept_blocks().get()));
    return absl::OkStatus();
  }

  void Enter(int step) {
    if (timeline_ != nullptr) timeline_->set_step(step);
  }

  Operands WithReceivedKeys(Operands operands, int step) const {
    operands.k = {exchange_.inbox(job_.space.ring_k[step % 2]), kv_heads_ * job_.format.qk_size};
    operands.v = {exchange_.inbox(job_.space.ring_v[step % 2]), kv_heads_ * job_.format.v_size};
    operands.quantized.pages = exchange_.inbox(job_.space.ring_k[step % 2]);
    operands.key_rows = job_.plan.steps[step].key_rows;
    return operands;
  }

  absl::Status StartTransfer(int step, const Operands& own, const Operands& held) {
    const NvtxRange range("ringattn transfer");
    const PlanStep& plan = job_.plan.steps[step];
    const Operands& source = plan.forwards ? held : own;
    const HeadFormat& format = job_.format;
    const int64_t k_buffer = job_.space.ring_k[step % 2];
    if (job_.spec->sage) {
      AddMessages(plan, source.quantized.pages, k_buffer, format.PageBytes(1, kv_heads_));
    } else {
      AddMessages(plan, source.k.data, k_buffer, format.QkBytes(1, kv_heads_));
      AddMessages(plan, source.v.data, job_.space.ring_v[step % 2], format.VBytes(1, kv_heads_));
    }
    return exchange_.Start();
  }

  void AddMessages(const PlanStep& plan, const void* source, int64_t buffer, int64_t row_bytes) {
    for (const Transfer& send : plan.sends) {
      exchange_.AddSend(job_.RankOf(send.peer, job_.group),
                        static_cast<const std::byte*>(source) + send.from_row * row_bytes,
                        send.rows * row_bytes, buffer + send.to_row * row_bytes);
    }
    for (const Transfer& receive : plan.receives) {
      exchange_.AddReceive(job_.RankOf(receive.peer, job_.group),
                           buffer + receive.to_row * row_bytes, receive.rows * row_bytes);
    }
  }

  absl::Status Quantize(Quantization& quantization, Operands& operands) {
    const NvtxRange range("ringattn quantisation");
    Enter(kQuantisationStep);
    const int interval = timeline_ != nullptr ? timeline_->Begin(Track::kCompute) : 0;
    Enter(kAllToAllStep);
    ASSIGN_OR_RETURN(operands, quantization.Apply(operands));
    if (timeline_ != nullptr) timeline_->End(interval);
    return absl::OkStatus();
  }

  absl::Status Compute(Chunk& chunk, int step, const Operands& operands) {
    const bool idle =
        chunk.kernel == nullptr || (step > 0 && job_.plan.schedule.steps[step].empty());
    if (idle) return absl::OkStatus();
    const NvtxRange range("ringattn kernel");
    if (timeline_ == nullptr) return chunk.kernel->Run(step, operands);
    const int interval = timeline_->Begin(Track::kCompute);
    absl::Status status = chunk.kernel->Run(step, operands);
    timeline_->End(interval);
    return status;
  }

  kernels::Device& device_;
  const Assignment job_;
  const int kv_heads_;
  Exchange exchange_;
  const kernels::Buffer scratch_;
  kernels::Buffer block_mask_;          // If the spec has its values.
  KernelKind kind_;                     // One that takes every chunk, once they are prepared.
  std::optional<AllToAll> all_to_all_;  // With several head groups.
  std::vector<Chunk> chunks_;           // One, unless the ring has a single position.
  Timeline* timeline_ = nullptr;
};

absl::Status CheckPlace(const ValidSpec& spec, const Group& group, const Mesh& mesh,
                        const ExecutorOptions& options) {
  const int ranks = options.ring_share ? 1 : mesh.ranks();
  if (group.size() != ranks || group.rank < 0 || group.rank >= ranks) {
    return absl::InvalidArgumentError(absl::StrCat("this is rank ", group.rank, " of ",
                                                   group.size(), ", but the job runs on ", ranks));
  }
  if (mesh.ranks() > 1 && group.transport == nullptr) {
    return absl::InvalidArgumentError(absl::StrCat(mesh.ranks(), " ranks need a transport"));
  }
  if (!options.ring_share) return absl::OkStatus();
  if (mesh.strategy() == Strategy::kHybrid) {
    return absl::InvalidArgumentError("ring_share needs the ring or ulysses strategy, not hybrid");
  }
  const int groups = mesh.head_groups;
  if (spec->heads % groups != 0 || (spec->kv_heads % groups != 0 && groups % spec->kv_heads != 0)) {
    return absl::InvalidArgumentError(absl::StrCat("ring_share: ", groups, " ranks cannot share ",
                                                   spec->heads, " heads and ", spec->kv_heads,
                                                   " K/V heads equally"));
  }
  if (options.ring_share_rank < 0 || options.ring_share_rank >= mesh.ranks()) {
    return absl::InvalidArgumentError(absl::StrCat("ring_rank is ", options.ring_share_rank,
                                                   ", but must be from 0 to ", mesh.ranks() - 1));
  }
  return absl::OkStatus();
}

}  // namespace

absl::StatusOr<std::unique_ptr<Executor>> Executor::Create(kernels::Device& device, Group group,
                                                           const ValidSpec& spec,
                                                           const Layout& layout,
                                                           const ExecutorOptions& options) {
  RETURN_IF_ERROR(CheckPlace(spec, group, layout.mesh, options));
  ASSIGN_OR_RETURN(const KernelKind kind,
                   kernels::ChooseKernel(device.info(), spec->dtype, options.kernel));
  if (const std::optional<Sage>& sage = spec->sage) {
    // Only the spec is checked here. PrepareQuantizer refuses a kernel with no 8-bit attention.
    if (const auto obstacle = SageObstacle(*spec, *sage, KernelKind::kAuto)) {
      return absl::InvalidArgumentError(*obstacle);
    }
  }

  const int rank = options.ring_share ? options.ring_share_rank : group.rank;
  Assignment job = {.spec = spec,
                    .layout = layout,
                    .position = rank / layout.mesh.head_groups,
                    .group = rank % layout.mesh.head_groups,
                    .query_rows = CountRows(ShardOf(spec, Side::kQuery, layout, rank)),
                    .key_rows = CountRows(ShardOf(spec, Side::kKey, layout, rank)),
                    .strided = options.strided,
                    .ring_share = options.ring_share,
                    .format = HeadFormat(spec, device.info().kind)};
  job.plan = MakePlan(spec, layout, job.position);
  if (options.ring_share && layout.mesh.head_groups == 1) {
    ASSIGN_OR_RETURN(job.plan, WithSelfSends(std::move(job.plan)));
  }
  job.space = DescribeWorkspace(spec, layout, rank, job.plan, job.format, job.strided);

  ASSIGN_OR_RETURN(
      Exchange exchange,
      Exchange::Create(device, std::move(group), job.space.inbox_bytes, MostRingMessages(job)));
  ASSIGN_OR_RETURN(kernels::Buffer scratch, device.AllocateWorkspace(job.space.scratch_bytes));
  auto executor = std::make_unique<RingExecutor>(device, std::move(job), std::move(exchange),
                                                 std::move(scratch), kind);
  RETURN_IF_ERROR(executor->Prepare());
  return executor;
}

}  // namespace ringattn::internal

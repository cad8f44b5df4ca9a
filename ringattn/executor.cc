#include "ringattn/executor.h"

#include <algorithm>
#include <optional>
#include <utility>

#include "absl/strings/str_cat.h"
#include "base/status_macros.h"
#include "ringattn/exchange.h"
#include "ringattn/plan/sage_policy.h"
#include "ringattn/quantization.h"
#include "ringattn/staging.h"
#include "ringattn/timeline.h"

namespace ringattn::internal {
namespace {

using kernels::Operands;

class RingExecutor final : public Executor {
 public:
  RingExecutor(kernels::Device& device, Assignment job, Exchange exchange, kernels::Buffer scratch,
               KernelKind kind, std::unique_ptr<kernels::BlockKernel> kernel,
               std::unique_ptr<kernels::Quantizer> quantizer)
      : job_(std::move(job)),
        kv_heads_(job_.heads(job_.group).kv.count),
        exchange_(std::move(exchange)),
        scratch_(std::move(scratch)),
        staging_(device, job_, exchange_, scratch_.data()),
        kind_(kind),
        kernel_(std::move(kernel)) {
    if (quantizer != nullptr) {
      quantization_.emplace(job_, exchange_, scratch_.data(), std::move(quantizer));
    }
  }

  absl::Status Run(const AttentionTensors& given) override {
    ASSIGN_OR_RETURN(const AttentionTensors tensors, staging_.Check(given));
    const NvtxRange range("ringattn pass");
    absl::Status status = RunRing(tensors);
    if (!status.ok()) exchange_.Abandon();
    return status;
  }

  KernelKind kernel() const override { return kind_; }

  void Observe(Timeline* timeline) override {
    timeline_ = timeline;
    if (exchange_.transport() != nullptr) exchange_.transport()->Observe(timeline);
  }

 private:
  // The ring. While the kernel reads one ping-pong buffer, the next step's keys fill the other.
  absl::Status RunRing(const AttentionTensors& tensors) {
    Enter(kAllToAllStep);
    ASSIGN_OR_RETURN(Operands own, staging_.Before(tensors));
    if (quantization_) {
      const NvtxRange range("ringattn quantisation");
      ASSIGN_OR_RETURN(own, quantization_->Apply(own));
    }
    const int steps = static_cast<int>(job_.plan.steps.size());
    for (int step = 0; step < steps; ++step) {
      Enter(step);
      const Operands held = step == 0 ? own : WithReceivedKeys(own, step);
      if (step + 1 < steps) RETURN_IF_ERROR(StartTransfer(step + 1, own, held));
      RETURN_IF_ERROR(Compute(step, held));
      RETURN_IF_ERROR(exchange_.Finish());
    }
    Enter(kAllToAllStep);
    return staging_.After(tensors);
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

  absl::Status Compute(int step, const Operands& operands) {
    const bool idle = kernel_ == nullptr || (step > 0 && job_.plan.schedule.steps[step].empty());
    if (idle) return absl::OkStatus();
    const NvtxRange range("ringattn kernel");
    if (timeline_ == nullptr) return kernel_->Run(step, operands);
    const int interval = timeline_->Begin(Track::kCompute);
    absl::Status status = kernel_->Run(step, operands);
    timeline_->End(interval);
    return status;
  }

  const Assignment job_;
  const int kv_heads_;
  Exchange exchange_;
  kernels::Buffer scratch_;
  Staging staging_;
  const KernelKind kind_;
  std::unique_ptr<kernels::BlockKernel> kernel_;  // Null with no query or no head.
  std::optional<Quantization> quantization_;      // In 8 bits, unless there is no head.
  Timeline* timeline_ = nullptr;
};

absl::Status CheckPlace(const Group& group, const Mesh& mesh, const ExecutorOptions& options) {
  const int ranks = options.ring_share ? 1 : mesh.ranks();
  if (group.size() != ranks || group.rank < 0 || group.rank >= ranks) {
    return absl::InvalidArgumentError(absl::StrCat("this is rank ", group.rank, " of ",
                                                   group.size(), ", but the job runs on ", ranks));
  }
  if (mesh.ranks() > 1 && group.transport == nullptr) {
    return absl::InvalidArgumentError(absl::StrCat(mesh.ranks(), " ranks need a transport"));
  }
  if (!options.ring_share) return absl::OkStatus();
  if (mesh.head_groups > 1) {
    return absl::InvalidArgumentError(absl::StrCat(
        "ring_share needs the ring strategy, but the mesh has ", mesh.head_groups, " head groups"));
  }
  if (options.ring_share_rank < 0 || options.ring_share_rank >= mesh.ring_size) {
    return absl::InvalidArgumentError(absl::StrCat("ring_rank is ", options.ring_share_rank,
                                                   ", but must be from 0 to ", mesh.ring_size - 1));
  }
  return absl::OkStatus();
}

// In one exchange: K and V for each transfer, Q, K and V for each head group, or a summary for each
// position.
int64_t MostMessages(const Assignment& job) {
  size_t most = std::max(3 * job.mesh.head_groups, job.mesh.ring_size);
  for (const PlanStep& step : job.plan.steps) {
    most = std::max({most, 2 * step.sends.size(), 2 * step.receives.size()});
  }
  return static_cast<int64_t>(most);
}

}  // namespace

absl::StatusOr<std::unique_ptr<Executor>> Executor::Create(kernels::Device& device, Group group,
                                                           const ValidSpec& spec,
                                                           const Layout& layout,
                                                           const ExecutorOptions& options) {
  RETURN_IF_ERROR(CheckPlace(group, layout.mesh, options));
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
                    .mesh = layout.mesh,
                    .position = rank / layout.mesh.head_groups,
                    .group = rank % layout.mesh.head_groups,
                    .strided = options.strided,
                    .ring_share = options.ring_share,
                    .format = HeadFormat(spec, device.info().kind)};
  job.plan = MakePlan(spec, layout, job.position);
  if (options.ring_share) {
    ASSIGN_OR_RETURN(job.plan, WithSelfSends(std::move(job.plan)));
  }
  job.space = DescribeWorkspace(spec, job.mesh, job.group, job.plan, job.format, job.strided);

  ASSIGN_OR_RETURN(Exchange exchange, Exchange::Create(device, std::move(group),
                                                       job.space.inbox_bytes, MostMessages(job)));
  kernels::Buffer scratch;
  if (job.space.scratch_bytes > 0) {
    ASSIGN_OR_RETURN(scratch, device.Allocate(job.space.scratch_bytes));
  }
  std::unique_ptr<kernels::BlockKernel> kernel;
  std::unique_ptr<kernels::Quantizer> quantizer;
  if (const HeadRange heads = job.heads(job.group).query; heads.count > 0) {
    const kernels::AttentionProblem problem = MakeProblem(spec, job.format, heads);
    if (spec->sage) {
      ASSIGN_OR_RETURN(quantizer, device.PrepareQuantizer(
                                      kind, problem, MakeQuantizerJob(spec, layout, job.position)));
    }
    if (job.plan.query_rows > 0) {
      ASSIGN_OR_RETURN(kernel, device.PrepareAttention(kind, problem, job.plan.schedule));
    }
  }
  return std::make_unique<RingExecutor>(device, std::move(job), std::move(exchange),
                                        std::move(scratch), kind, std::move(kernel),
                                        std::move(quantizer));
}

}  // namespace ringattn::internal

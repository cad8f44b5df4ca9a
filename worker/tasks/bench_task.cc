#include <cmath>
#include <functional>

#include "base/status_macros.h"
#include "daemon/wire.h"
#include "daemon/wire_mask.h"
#include "kernels/random.h"
#include "worker/bench/bench.h"
#include "worker/bench/bench_links.h"
#include "worker/tasks/task.h"

namespace ringattn::worker {
namespace {

// The same on every rank.
void InventBias(AttentionSpec& spec) {
  for (size_t head = 0; head < spec.alibi_slopes.size(); ++head) {
    spec.alibi_slopes[head] = std::exp2(-8.0F * (head + 1) / spec.heads);
  }
  if (!spec.bucketed_bias) return;
  std::vector<float>& table = spec.bucketed_bias->table;
  for (size_t i = 0; i < table.size(); ++i) table[i] = kernels::NormalAt(/*seed=*/5, i);
}

class BenchTask final : public Task {
 public:
  explicit BenchTask(const TaskContext& context) : context_(context) {}

  absl::Status Compute(int, internal::Computed& computed) override {
    if (context_.task.bench().links()) return MeasureLinks(*computed.mutable_measurement());
    ASSIGN_OR_RETURN(const BenchTimes times, Measure(context_.task.bench()));
    computed.set_kernel(daemon::ToProto(times.kernel));
    internal::Measurement& measured = *computed.mutable_measurement();
    measured.set_median_ms(times.median_ms);
    measured.set_min_ms(times.min_ms);
    measured.set_max_ms(times.max_ms);
    measured.set_calls(times.calls);
    measured.set_flops(times.flops);
    measured.set_error(times.error);
    measured.set_trace(times.trace);
    return absl::OkStatus();
  }

 private:
  // A message is as large as one rank's keys and values in the task's attention.
  absl::Status MeasureLinks(internal::Measurement& measured) const {
    const internal::Task& task = context_.task;
    const internal::Attention& attention = task.attention();
    const int64_t bytes = attention.lengths(0) / task.ranks_size() * attention.kv_heads() *
                          (attention.head_size() + attention.v_head_size()) *
                          SizeOf(daemon::FromProto(attention.dtype()));
    ASSIGN_OR_RETURN(const std::vector<IncomingLink> links,
                     BenchLinks(*context_.rank.device, context_.group, bytes,
                                std::hash<std::string>()(task.job())));
    for (const IncomingLink& link : links) {
      internal::LinkRate& rate = *measured.add_links();
      rate.set_from(task.ranks(link.from));
      rate.set_to(task.ranks(context_.group.rank));
      rate.set_transport(std::string(Name(link.transport)));
      rate.set_bytes_per_second(link.bytes_per_second);
      rate.set_intact(link.intact);
    }
    return absl::OkStatus();
  }

  absl::StatusOr<BenchTimes> Measure(const internal::BenchTask& bench) const {
    Rank& rank = context_.rank;
    if (bench.encode()) {
      if (rank.model == nullptr) return absl::InternalError("the worker has no model");
      return BenchEncode(*rank.device, context_.group, *rank.model, PassOptionsOf(context_.task),
                         bench.seconds());
    }
    AttentionSpec spec = daemon::FromProto(context_.task.attention(), DType::kF32);
    InventBias(spec);
    ASSIGN_OR_RETURN(const auto valid,
                     daemon::WithBlockMask(std::move(spec), context_.task.attention()));
    return BenchAttend(*rank.device, context_.group, valid, daemon::LayoutOf(context_.task),
                       {.kernel = daemon::FromProto(context_.task.kernel()),
                        .ring_share = bench.ring_share(),
                        .ring_share_rank = bench.ring_rank()},
                       bench.seconds(), bench.trace());
  }

  const TaskContext context_;
};

}  // namespace

std::unique_ptr<Task> MakeBenchTask(const TaskContext& context) {
  return std::make_unique<BenchTask>(context);
}

}  // namespace ringattn::worker

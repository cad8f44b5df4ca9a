#include <cmath>

#include "base/status_macros.h"
#include "daemon/wire.h"
#include "kernels/random.h"
#include "worker/bench/bench.h"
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
  absl::StatusOr<BenchTimes> Measure(const internal::BenchTask& bench) const {
    Rank& rank = context_.rank;
    if (bench.encode()) {
      if (rank.model == nullptr) return absl::InternalError("the worker has no model");
      return BenchEncode(*rank.device, context_.group, *rank.model, PassOptionsOf(context_.task),
                         bench.seconds());
    }
    AttentionSpec spec = daemon::FromProto(context_.task.attention(), DType::kF32);
    InventBias(spec);
    ASSIGN_OR_RETURN(const auto valid, internal::ValidSpec::From(std::move(spec)));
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

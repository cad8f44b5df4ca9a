#include <algorithm>
#include <span>
#include <utility>
#include <vector>

#include "base/status_macros.h"
#include "daemon/wire.h"
#include "worker/tasks/task.h"

namespace ringattn::worker {
namespace {

class EncodeTask final : public Task {
 public:
  explicit EncodeTask(const TaskContext& context)
      : context_(context), encode_(context.task.encode()), options_(PassOptionsOf(context.task)) {}

  absl::Status Prepare() override {
    if (context_.rank.model == nullptr) return absl::InternalError("the worker has no model");
    if (encode_.model_fingerprint() != context_.rank.model->info().fingerprint) {
      return absl::FailedPreconditionError("the service's model has changed during the call");
    }
    ASSIGN_OR_RETURN(
        pass_, context_.rank.model->Start(context_.group, options_,
                                          std::span(encode_.ids().data(), encode_.ids().size())));
    layers_ = layers_left_ = pass_->layers();
    return absl::OkStatus();
  }

  int layers() const override { return layers_; }

  absl::Status Compute(int layers, internal::Computed& computed) override {
    for (; layers > 0 && layers_left_ > 0; --layers, --layers_left_) {
      RETURN_IF_ERROR(pass_->Advance());
    }
    computed.set_kernel(daemon::ToProto(pass_->kernel()));
    if (layers_left_ > 0) return absl::OkStatus();
    absl::StatusOr<std::vector<float>> pooled = hidden() ? std::vector<float>() : pass_->Pool();
    // A result that is not finite leaves the transport sound, once this rank's exchanges have
    // ended.
    if (!absl::IsOutOfRange(pooled.status())) RETURN_IF_ERROR(pooled.status());
    RETURN_IF_ERROR(internal::Drain(*context_.rank.device, context_.group));
    if (context_.group.rank == 0) {
      ASSIGN_OR_RETURN(vectors_, std::move(pooled));
    }
    values_ = hidden() ? int64_t{encode_.ids_size()} * width() : std::ssize(vectors_);
    return absl::OkStatus();
  }

  bool has_output() const override { return taken_ < values_; }

  absl::Status TakeOutput(std::string& piece) override {
    const int64_t rows = std::max<int64_t>(daemon::kChunkBytes / sizeof(float) / width(), 1);
    const int64_t count = std::min(rows * width(), values_ - taken_);
    const int64_t first = std::exchange(taken_, taken_ + count);
    if (hidden()) {
      vectors_.resize(count);
      RETURN_IF_ERROR(pass_->ReadHidden(first / width(), vectors_));
    }
    piece.assign(reinterpret_cast<const char*>(&vectors_[hidden() ? 0 : first]),
                 count * sizeof(float));
    return absl::OkStatus();
  }

 private:
  bool hidden() const { return !options_.pools(); }
  int width() const { return pass_->row_width(); }

  const TaskContext context_;
  const internal::EncodeTask& encode_;
  const encoder::PassOptions options_;
  std::unique_ptr<encoder::Pass> pass_;
  int layers_ = 0;
  int layers_left_ = 0;
  std::vector<float> vectors_;  // All the pooled ones, or the latest hidden rows.
  int64_t values_ = 0;          // Of this rank's output.
  int64_t taken_ = 0;
};

}  // namespace

encoder::PassOptions PassOptionsOf(const internal::Task& task) {
  const internal::EncodeTask& encode = task.encode();
  const internal::Attention& attention = task.attention();
  encoder::PassOptions options = {
      .lengths = {attention.lengths().begin(), attention.lengths().end()},
      .layout = daemon::LayoutOf(task),
      .kernel = daemon::FromProto(task.kernel())};
  if (encode.pooling() != v1::POOLING_AUTO) {
    options.pooling = static_cast<encoder::Pooling>(encode.pooling() - 1);
  }
  for (const internal::PooledSpan& span : encode.spans()) {
    options.spans.push_back({span.sequence(), span.begin(), span.end()});
  }
  options.dimensions = encode.dimensions();
  options.token_types.assign(encode.token_types().begin(), encode.token_types().end());
  options.layers.assign(encode.layers().begin(), encode.layers().end());
  options.following_ids.assign(encode.following_ids().begin(), encode.following_ids().end());
  options.predict_next = encode.predict_next();
  if (attention.has_sage()) options.sage = daemon::FromProto(attention.sage());
  return options;
}

std::unique_ptr<Task> MakeEncodeTask(const TaskContext& context) {
  return std::make_unique<EncodeTask>(context);
}

}  // namespace ringattn::worker

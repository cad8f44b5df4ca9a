#include <algorithm>
#include <span>
#include <utility>
#include <vector>

#include "base/status_macros.h"
#include "daemon/wire.h"
#include "encoder/prefix.h"
#include "ringattn/plan/context_plan.h"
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
    if (encode_.has_prefix()) RETURN_IF_ERROR(PreparePrefix());
    ASSIGN_OR_RETURN(
        pass_, context_.rank.model->Start(context_.group, options_,
                                          std::span(encode_.ids().data(), encode_.ids().size())));
    layers_ = layers_left_ = pass_->layers();
    return absl::OkStatus();
  }

  int layers() const override { return layers_; }

  absl::Status Compute(int layers, internal::Computed& computed) override {
    for (; layers > 0 && layers_left_ > 0; --layers, --layers_left_) {
      if (prefix_pass_ != nullptr) RETURN_IF_ERROR(AdvancePrefix());
      RETURN_IF_ERROR(pass_->Advance());
    }
    computed.set_kernel(daemon::ToProto(pass_->kernel()));
    if (layers_left_ > 0) return absl::OkStatus();
    absl::StatusOr<std::vector<float>> pooled = hidden() ? std::vector<float>() : pass_->Pool();
    // A result that is not finite leaves the transport sound, once this rank's exchanges have
    // ended.
    if (!absl::IsOutOfRange(pooled.status())) RETURN_IF_ERROR(pooled.status());
    RETURN_IF_ERROR(internal::Drain(*context_.rank.device, context_.group));
    if (prefix_pass_ != nullptr) context_.rank.prefixes.Add(encode_.prefix().id(), prefix_);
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
  // Finds the prefix, or starts its pass. The options are then those of the inputs that follow it.
  absl::Status PreparePrefix() {
    const internal::PrefixTask& task = encode_.prefix();
    if (task.compute()) {
      const auto filled = std::make_shared<encoder::Prefix>();
      prefix_ = filled;
      encoder::PassOptions whole = {.lengths = options_.lengths,
                                    .layout = options_.layout,
                                    .pooling = encoder::Pooling::kNone,
                                    .kernel = options_.kernel,
                                    .sage = options_.sage,
                                    .fills = filled.get()};
      if (!options_.layers.empty()) whole.layers = {std::max(std::ranges::max(options_.layers), 1)};
      ASSIGN_OR_RETURN(prefix_pass_,
                       context_.rank.model->Start(context_.group, whole,
                                                  std::span(task.ids().data(), task.ids().size())));
    } else {
      prefix_ = context_.rank.prefixes.Find(task.id());
      if (prefix_ == nullptr) return absl::NotFoundError("the prefix has been evicted");
    }
    options_.lengths.assign(task.input_lengths().begin(), task.input_lengths().end());
    options_.layout = internal::FollowerLayout(options_.lengths, context_.group.size());
    options_.sage.reset();
    options_.follows = prefix_.get();
    options_.first_position = task.input_position();
    return absl::OkStatus();
  }

  absl::Status AdvancePrefix() {
    RETURN_IF_ERROR(prefix_pass_->Advance());
    if (layers_left_ < layers_ || context_.group.size() == 1) return absl::OkStatus();
    // The inputs' ids go up next. Unlike the wait inside that copy, this one can be aborted.
    return internal::Drain(*context_.rank.device, context_.group);
  }

  bool hidden() const { return !options_.pools(); }
  int width() const { return pass_->row_width(); }

  const TaskContext context_;
  const internal::EncodeTask& encode_;
  encoder::PassOptions options_;
  std::shared_ptr<const encoder::Prefix> prefix_;
  std::unique_ptr<encoder::Pass> prefix_pass_;  // If the task computes the prefix.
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

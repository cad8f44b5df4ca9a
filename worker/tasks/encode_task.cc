#include <algorithm>
#include <span>
#include <vector>

#include "base/status_macros.h"
#include "daemon/wire.h"
#include "worker/tasks/task.h"

namespace ringattn::worker {
namespace {

class EncodeTask final : public Task {
 public:
  explicit EncodeTask(const TaskContext& context)
      : context_(context),
        encode_(context.task.encode()),
        options_(PassOptionsOf(context.task, encode_)) {}

  absl::Status Prepare() override {
    if (context_.rank.model == nullptr) return absl::InternalError("the worker has no model");
    ASSIGN_OR_RETURN(
        pass_, context_.rank.model->Start(context_.group, options_,
                                          std::span(encode_.ids().data(), encode_.ids().size())));
    slices_ = slices_left_ = pass_->slices();
    return absl::OkStatus();
  }

  int slices() const override { return slices_; }

  absl::Status Compute(int slices, internal::Computed& computed) override {
    for (; slices > 0 && slices_left_ > 0; --slices, --slices_left_) {
      RETURN_IF_ERROR(pass_->Advance());
    }
    computed.set_kernel(daemon::ToProto(pass_->kernel()));
    if (slices_left_ > 0) return absl::OkStatus();
    if (hidden()) {
      values_ = int64_t{encode_.ids_size()} * width();
    } else {
      embeddings_ = pass_->Pool();
      // A result that is not finite fails as output: a failed step would end the epoch, and with
      // it every other job.
      if (!absl::IsOutOfRange(embeddings_.status())) RETURN_IF_ERROR(embeddings_.status());
      if (context_.group.rank == 0) values_ = embeddings_.ok() ? std::ssize(*embeddings_) : 1;
    }
    RETURN_IF_ERROR(internal::Drain(*context_.rank.device, context_.group));
    // This step's reply lets the next job line up, which can then have the same host memory. A GPU
    // would stand idle while this delayed the reply.
    if (!hidden() && context_.rank.device->info().kind == DeviceKind::kCpu) pass_.reset();
    return absl::OkStatus();
  }

  bool has_output() const override { return taken_ < values_; }

  absl::Status TakeOutput(std::string& piece) override {
    const int64_t rows = std::max<int64_t>(daemon::kChunkBytes / sizeof(float) / width(), 1);
    std::vector<float> values(std::min(rows * width(), values_ - taken_));
    if (hidden()) {
      RETURN_IF_ERROR(pass_->ReadHidden(taken_ / width(), values));
    } else {
      RETURN_IF_ERROR(embeddings_.status());
      std::copy_n(embeddings_->begin() + taken_, values.size(), values.begin());
    }
    taken_ += std::ssize(values);
    piece.assign(reinterpret_cast<const char*>(values.data()), values.size() * sizeof(float));
    return absl::OkStatus();
  }

 private:
  bool hidden() const { return encode_.pooling() == v1::POOLING_NONE; }
  int width() const { return context_.rank.model->info().width; }

  const TaskContext context_;
  const internal::EncodeTask& encode_;
  const encoder::PassOptions options_;
  std::unique_ptr<encoder::Pass> pass_;
  int slices_ = 0;
  int slices_left_ = 0;
  absl::StatusOr<std::vector<float>> embeddings_;
  int64_t values_ = 0;  // Of this rank's output.
  int64_t taken_ = 0;
};

}  // namespace

encoder::PassOptions PassOptionsOf(const internal::Task& task, const internal::EncodeTask& encode) {
  encoder::PassOptions options = {.lengths = {encode.lengths().begin(), encode.lengths().end()},
                                  .layout = daemon::LayoutOf(task),
                                  .kernel = daemon::FromProto(task.kernel())};
  if (encode.pooling() != v1::POOLING_AUTO) {
    options.pooling = static_cast<encoder::Pooling>(encode.pooling() - 1);
  }
  for (const internal::PooledSpan& span : encode.spans()) {
    options.spans.push_back({span.sequence(), span.begin(), span.end()});
  }
  options.dimensions = encode.dimensions();
  if (encode.has_sage()) options.sage = daemon::FromProto(encode.sage());
  return options;
}

std::unique_ptr<Task> MakeEncodeTask(const TaskContext& context) {
  return std::make_unique<EncodeTask>(context);
}

}  // namespace ringattn::worker

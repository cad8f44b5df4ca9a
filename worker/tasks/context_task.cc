// A rank's part in a resident context: shards it, appending to it, and attending against it.
#include <memory>
#include <utility>

#include "base/status_macros.h"
#include "daemon/wire.h"
#include "ringattn/context_executor.h"
#include "worker/tasks/tensor_task.h"

namespace ringattn::worker {
namespace {

using internal::KeyStore;

// The context lives as long as this task, and so ends with its stream or its coordinator.
class HoldTask final : public Task {
 public:
  explicit HoldTask(const TaskContext& context) : context_(context) {}
  ~HoldTask() override { context_.rank.contexts.erase(context_.task.context().context()); }

  absl::Status Prepare() override {
    const internal::Attention& full = context_.task.attention();
    ASSIGN_OR_RETURN(const auto spec,
                     internal::ValidSpec::From(daemon::FromProto(full, DType::kF32)));
    ASSIGN_OR_RETURN(KeyStore store, KeyStore::Create(*context_.rank.device, spec,
                                                      context_.group.size(), context_.group.rank));
    context_.rank.contexts[context_.task.context().context()] =
        std::make_shared<KeyStore>(std::move(store));
    return absl::OkStatus();
  }

  absl::Status Compute(int, internal::Computed&) override {
    return absl::InternalError("a task that holds a context does not compute");
  }

 private:
  const TaskContext context_;
};

// A call on a context. Its inputs wait on the device until it computes.
class CallTask : public TensorTask {
 public:
  // Only the device's thread may look the store up, so Reserve must run even with no input.
  bool wants_input() const override { return store_ == nullptr || TensorTask::wants_input(); }

 protected:
  explicit CallTask(const TaskContext& context) : TensorTask(context) {}

  absl::Status FindStore() {
    const auto found = context_.rank.contexts.find(context_.task.context().context());
    if (found == context_.rank.contexts.end()) return absl::AbortedError("the context is gone");
    store_ = found->second;
    return absl::OkStatus();
  }

  std::shared_ptr<KeyStore> store_;
};

class AppendTask final : public CallTask {
 public:
  explicit AppendTask(const TaskContext& context) : CallTask(context) {}

  absl::Status Reserve() override {
    RETURN_IF_ERROR(FindStore());
    const int64_t position = context_.task.context().position();
    rows_ = store_->RowsOf(position, position + spec_.kv_lengths[0]);
    ExpectKeys(rows_.length);
    return TensorTask::Reserve();
  }

  absl::Status Compute(int, internal::Computed&) override {
    RETURN_IF_ERROR(store_->Write(rows_, tensors().k.data, tensors().v.data));
    return device_.Synchronize();
  }

 private:
  internal::RowRun rows_;
};

class QueryTask final : public CallTask {
 public:
  explicit QueryTask(const TaskContext& context) : CallTask(context) {}

  absl::Status Reserve() override {
    RETURN_IF_ERROR(FindStore());
    return TensorTask::Reserve();
  }

  absl::Status Prepare() override {
    ASSIGN_OR_RETURN(const internal::ValidSpec spec, CompleteSpec());
    ASSIGN_OR_RETURN(executor_, internal::ContextExecutor::Create(
                                    device_, context_.group, spec,
                                    PlanContext(spec, store_->paging(), context_.group.rank),
                                    {.kernel = daemon::FromProto(context_.task.kernel())}));
    return absl::OkStatus();
  }

  absl::Status Compute(int, internal::Computed& computed) override {
    ASSIGN_OR_RETURN(const auto begin, device_.CreateEvent());
    ASSIGN_OR_RETURN(const auto end, device_.CreateEvent());
    RETURN_IF_ERROR(begin->Record());
    RETURN_IF_ERROR(executor_->Run(tensors(), store_->Read(spec_.kv_lengths[0])));
    RETURN_IF_ERROR(end->Record());
    RETURN_IF_ERROR(internal::Drain(device_, context_.group));
    ASSIGN_OR_RETURN(const double ms, end->MillisecondsSince(*begin));
    computed.mutable_measurement()->set_median_ms(ms);
    computed.set_kernel(daemon::ToProto(executor_->kernel()));
    return NoteNonFinite(computed);
  }

 private:
  std::unique_ptr<internal::ContextExecutor> executor_;
};

}  // namespace

std::unique_ptr<Task> MakeContextTask(const TaskContext& context) {
  switch (context.task.context().kind()) {
    case internal::ContextTask::APPEND:
      return std::make_unique<AppendTask>(context);
    case internal::ContextTask::ATTEND:
      return std::make_unique<QueryTask>(context);
    default:
      return std::make_unique<HoldTask>(context);
  }
}

}  // namespace ringattn::worker

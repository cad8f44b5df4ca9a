#include "base/status_macros.h"
#include "daemon/wire.h"
#include "ringattn/executor.h"
#include "worker/tasks/tensor_task.h"

namespace ringattn::worker {
namespace {

class AttendTask final : public TensorTask {
 public:
  explicit AttendTask(const TaskContext& context) : TensorTask(context) {
    ExpectKeys(RowsOf(internal::Side::kKey));
  }

  absl::Status Prepare() override {
    ASSIGN_OR_RETURN(const internal::ValidSpec spec, CompleteSpec());
    ASSIGN_OR_RETURN(executor_, internal::Executor::Create(
                                    device_, context_.group, spec, layout_,
                                    {.kernel = daemon::FromProto(context_.task.kernel())}));
    return absl::OkStatus();
  }

  absl::Status Compute(int, internal::Computed& computed) override {
    RETURN_IF_ERROR(executor_->Run(tensors()));
    computed.set_kernel(daemon::ToProto(executor_->kernel()));
    RETURN_IF_ERROR(internal::Drain(device_, context_.group));
    return NoteNonFinite(computed);
  }

 private:
  std::unique_ptr<internal::Executor> executor_;
};

}  // namespace

std::unique_ptr<Task> MakeAttendTask(const TaskContext& context) {
  return std::make_unique<AttendTask>(context);
}

}  // namespace ringattn::worker

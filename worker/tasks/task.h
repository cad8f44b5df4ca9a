// One rank's part of one job.
#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "ringattn/internal/cluster.pb.h"
#include "ringattn/transports/transport.h"
#include "worker/rank.h"

namespace ringattn::worker {

// On the device, unless it is `on_host`.
struct TaskTensor {
  std::byte* data = nullptr;
  int64_t bytes = 0;
  bool on_host = false;
};

// Its methods are called in order. Those that are not const, and its destructor, run on the
// device's thread, but Accept and TakeOutput need only Rank::RunCopy. Only Compute communicates.
class Task {
 public:
  virtual ~Task() = default;

  // Reserves the tensors, if it wants input.
  virtual absl::Status Reserve() { return absl::OkStatus(); }
  virtual bool wants_input() const { return false; }
  virtual absl::Status Accept(const internal::Input&) {
    return absl::InternalError("the task takes no input");
  }

  // Reserves the rest.
  virtual absl::Status Prepare() { return absl::OkStatus(); }
  // A task without a model has one.
  virtual int layers() const { return 1; }
  virtual absl::Status Compute(int layers, internal::Computed& computed) = 0;

  // The next piece of the output, of about daemon::kChunkBytes.
  virtual bool has_output() const { return false; }
  virtual absl::Status TakeOutput(std::string&) { return absl::OkStatus(); }

  // For a client's own transfer, in place of Accept and TakeOutput. Inputs are in the order of
  // Input::Tensor.
  virtual std::vector<TaskTensor> inputs() const { return {}; }
  virtual std::vector<TaskTensor> outputs() const { return {}; }
};

// All of it outlives the task.
struct TaskContext {
  Rank& rank;
  const internal::Group& group;
  const internal::Task& task;
};

std::unique_ptr<Task> MakeAttendTask(const TaskContext& context);
std::unique_ptr<Task> MakeContextTask(const TaskContext& context);
std::unique_ptr<Task> MakeEncodeTask(const TaskContext& context);
std::unique_ptr<Task> MakeBenchTask(const TaskContext& context);

encoder::PassOptions PassOptionsOf(const internal::Task& task);

}  // namespace ringattn::worker

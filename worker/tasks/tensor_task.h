// A task that takes an Attend's tensors in, and gives its results back.
#pragma once

#include <array>
#include <cstdint>
#include <memory>
#include <string>
#include <vector>

#include "ringattn/plan/sharding.h"
#include "ringattn/plan/valid_spec.h"
#include "worker/tasks/task.h"

namespace ringattn::worker {

class TensorTask : public Task {
 public:
  absl::Status Reserve() override;
  bool wants_input() const override;
  absl::Status Accept(const internal::Input& input) override;
  bool has_output() const override;
  absl::Status TakeOutput(std::string& piece) override;
  std::vector<TaskTensor> inputs() const override;
  std::vector<TaskTensor> outputs() const override;

 protected:
  // It expects the rank's shard of the queries, any bias, and as yet no keys.
  explicit TensorTask(const TaskContext& context);

  int64_t RowsOf(internal::Side side) const;
  void ExpectKeys(int64_t rows);

  // Once the inputs have arrived: the spec with the values of its bias and its block mask.
  absl::StatusOr<internal::ValidSpec> CompleteSpec();
  AttentionTensors tensors() const;

  // Once the output is complete. Kernels weigh a tile's hidden values by 0, and 0 times a NaN or an
  // infinity is NaN. So under a mask such a value spoils rows that do not see it.
  absl::Status NoteNonFinite(internal::Computed& computed);

  const TaskContext context_;
  kernels::Device& device_;
  const internal::Layout layout_;
  AttentionSpec spec_;

 private:
  // A tensor that is filled, or read out, from its first byte to its last.
  struct Streamed {
    int64_t bytes = 0;
    int64_t moved = 0;
    kernels::Buffer buffer;

    int64_t left() const { return bytes - moved; }
    TaskTensor whole() const { return {buffer.data(), bytes}; }
  };

  // The values of a bias that is part of the spec. Empty if there is none.
  std::vector<float>& table() {
    return spec_.bucketed_bias ? spec_.bucketed_bias->table : spec_.alibi_slopes;
  }

  const DType bias_dtype_;
  std::unique_ptr<std::byte[]> table_bytes_;
  std::array<Streamed, internal::Input::Tensor_ARRAYSIZE> inputs_;
  Streamed out_;
  Streamed lse_;
};

}  // namespace ringattn::worker

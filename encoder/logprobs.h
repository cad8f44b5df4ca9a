// A causal language model's head: from each last hidden state to the next token's log-probability.
#pragma once

#include <cstdint>
#include <span>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "encoder/network.h"

namespace ringattn::encoder {

// Why the model gives no log-probabilities, or nothing. `checkpoint` is null if the weights are
// random.
std::string LogprobsObstacle(const Architecture& architecture, Tensors* checkpoint);

// One pass's log-probabilities, on one rank. Logits are made for a tile of rows and of the
// vocabulary at a time, and folded into a running softmax, so a row keeps only 16 bytes.
class Logprobs {
 public:
  // Adds to the fields of `info` that bound a pass's memory.
  static void CountMemory(DeviceKind device, ModelInfo& info);

  // Of the rows of the head that one tile of logits takes. 0 without a head.
  static int64_t HeadTileBytes(DeviceKind device, const ModelInfo& info);

  // `ids` are those of `shard`. It allocates all that the others need.
  static absl::StatusOr<Logprobs> Create(const Network& network, const PassOptions& options,
                                         std::span<const TokenRange> shard,
                                         std::span<const int32_t> ids);

  // Before the first layer, while an upload waits for no peer.
  absl::Status Start();

  // Queues the work for this rank's last hidden states. It does not communicate.
  absl::Status Run(const internal::Group& group, const std::byte* hidden);

  // As Pass::ReadHidden, whose caller has checked the rows.
  absl::Status Read(int64_t first_row, std::span<float> rows) const;
  int row_width() const { return predict_next_ ? 3 : 1; }

 private:
  Logprobs() = default;

  // Some of the head's rows, on the device.
  struct Words {
    int64_t first = 0;
    int64_t count = 0;
    const std::byte* table = nullptr;
  };

  // The `count` words from `first` on, or fewer at the end.
  absl::StatusOr<Words> UseWords(int64_t first, int64_t count) const;
  absl::Status RunRows(int64_t row, int64_t rows, const std::byte* hidden, const Words& words);

  const Network* network_ = nullptr;
  bool predict_next_ = false;
  std::vector<int32_t> next_ids_;  // Of each row, or -1.
  kernels::Buffer targets_;        // The same, on the device.
  kernels::Buffer summaries_;
  kernels::Buffer logits_;
};

}  // namespace ringattn::encoder

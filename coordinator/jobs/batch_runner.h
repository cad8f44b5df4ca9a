// Takes one batch of sequences through the model, and again if it loses a rank.
#pragma once

#include <functional>
#include <memory>
#include <span>

#include "coordinator/jobs/attempt.h"

namespace ringattn::coordinator {

struct EncodeBatch {
  std::shared_ptr<const internal::ServedModel> model;
  const v1::EncodeRequest& options;  // All but its sequences.
  std::span<const v1::Sequence* const> sequences;
  bool short_calls = false;  // As a Job's.
  Attempt::Progress progress;
  // Reads all of the output: hidden rows from every rank, or vectors from the first.
  std::function<absl::Status(Attempt& attempt)> collect;
};

absl::StatusOr<v1::Report> RunBatch(const Caller& caller, const EncodeBatch& batch);

// The task of the rank that has `shard` of the batch.
internal::Task EncodeTaskOf(const EncodeBatch& batch, std::span<const TokenRange> shard);

// Reads the next vectors, and gives `take` them in messages. They are numbered from `first` to
// `end`.
absl::Status ReadVectors(Attempt& attempt, int64_t first, int64_t end, int width,
                         const std::function<absl::Status(v1::EncodeResponse)>& take);

}  // namespace ringattn::coordinator

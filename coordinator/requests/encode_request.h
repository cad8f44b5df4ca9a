// Validates an Encode request, and cuts it into batches. Pure.
#pragma once

#include <cstdint>
#include <span>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "coordinator/requests/job.h"

namespace ringattn::coordinator {

// The sequences' lengths, or INVALID_ARGUMENT with the field and its value. FAILED_PRECONDITION if
// the request was made for another model.
absl::StatusOr<std::vector<int64_t>> ParseEncode(const v1::EncodeRequest& request,
                                                 const v1::Model& model, int ranks);

// For a request that has passed ParseEncode with these `lengths`: whether it can have its prefix.
absl::Status CheckPrefix(const v1::EncodeRequest& request, std::span<const int64_t> lengths,
                         const internal::ServedModel& model);

// The attention of some of a model's layers.
absl::StatusOr<internal::ValidSpec> LayerSpec(const internal::LayerKind& kind,
                                              std::vector<int64_t> lengths,
                                              const std::optional<Sage>& sage = {});

// One pass of sequences with these lengths through the model.
absl::StatusOr<Job> EncodeJob(std::shared_ptr<const internal::ServedModel> model,
                              std::vector<int64_t> lengths, const v1::Execution& execution);

// Whether it asks for the output of the model's head.
bool WantsScores(const v1::EncodeRequest& request);

// Whether its result has a row for each token, and not pooled vectors.
bool WantsTokenRows(const v1::EncodeRequest& request);

// How many hidden states give results, and those that a valid request names, counted from 0.
int CountStates(const v1::EncodeRequest& request);
std::vector<int> LayersOf(const v1::EncodeRequest& request, const v1::Model& model);
Extent ExtentOf(const v1::EncodeRequest& request, const v1::Model& model);

// How many vectors pooling gives, and how many values each has, or each token's row.
int64_t CountVectors(const v1::Sequence& sequence);
int64_t CountVectors(const v1::EncodeRequest& request);
int VectorWidth(const v1::EncodeRequest& request, const v1::Model& model);

// Equal for requests that may share a batch.
std::string BatchKind(const v1::EncodeRequest& request);

// Consecutive sequences that go through the model together.
struct Batch {
  int64_t first_sequence = 0;
  int64_t first_token = 0;
  std::vector<int64_t> lengths;
};

// Each holds at most `max_tokens`, unless it is one longer sequence.
std::vector<Batch> CutIntoBatches(std::span<const int64_t> lengths, int64_t max_tokens);

}  // namespace ringattn::coordinator

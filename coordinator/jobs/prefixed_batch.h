// Takes one batch through the model after a shared prefix.
//
// The batch goes to the ranks that hold the prefix. If none do, the same job computes it, so a
// prefix is never evicted before it has served, and no job keeps memory while it waits for more.
#pragma once

#include <string>

#include "coordinator/jobs/batch_runner.h"

namespace ringattn::coordinator {

// The same for exactly those requests that may share a prefix's K and V.
std::string PrefixKey(const Caller& caller, const v1::Model& model,
                      const v1::EncodeRequest& request);

// How many of the prefix's last tokens run again before each sequence, and give the batch's first
// rows of it. One does for log-probabilities, since its hidden state predicts the next token.
int CountLeadTokens(const v1::EncodeRequest& request);

// As RunBatch. The rows of its output lie as FollowerLayout says.
absl::StatusOr<v1::Report> RunPrefixedBatch(const Caller& caller, const EncodeBatch& batch,
                                            const std::string& key);

}  // namespace ringattn::coordinator

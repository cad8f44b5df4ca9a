// An Encode that is small enough to share its batch with other calls.
#pragma once

#include <memory>

#include "coordinator/jobs/caller.h"

namespace ringattn::coordinator {

// `request` is valid for `model`, and takes up `tokens` of a batch.
absl::StatusOr<v1::Report> RunShortEncode(const Caller& caller,
                                          const std::shared_ptr<const internal::ServedModel>& model,
                                          const v1::EncodeRequest& request, int64_t tokens,
                                          const Writer<v1::EncodeResponse>& write);

}  // namespace ringattn::coordinator

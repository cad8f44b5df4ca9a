// Jobs for the tests that reserve ranks.
#pragma once

#include <deque>

#include "coordinator/scheduling/scheduler.h"

namespace ringattn::coordinator {

// Gives up once it has been asked a few times, which only a caller that waits does.
inline CancelCheck Briefly() {
  return [asked = 0]() mutable {
    return ++asked > 3 ? absl::CancelledError("gave up") : absl::OkStatus();
  };
}

// `bytes` in all, spread over its ranks: an Encode by a model that takes a byte for each token. A
// reservation refers to its job, so jobs are kept.
inline Job& JobOf(int cp_size, int64_t bytes = 1, std::vector<int> group = {}) {
  ABSL_CONST_INIT static absl::Mutex mutex(absl::kConstInit);
  static std::deque<Job> jobs;
  auto model = std::make_shared<internal::ServedModel>();
  model->set_bytes_per_token(1);
  const absl::MutexLock lock(&mutex);
  jobs.push_back({.spec = *internal::ValidSpec::From(
                      {.dtype = DType::kF32, .heads = 1, .head_size = 4, .lengths = {bytes}}),
                  .kind = Job::Kind::kEncode,
                  .cp_group = std::move(group),
                  .model = model});
  jobs.back().execution.set_cp_size(cp_size);
  return jobs.back();
}

}  // namespace ringattn::coordinator

// Validates an Attend header. Pure.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "coordinator/requests/job.h"

namespace ringattn::coordinator {

struct InputTensor {
  enum class Role { kQ, kK, kV, kQkv, kBias };

  std::string name;
  Role role = Role::kQ;
  int64_t bytes = 0;
};

// A job whose tensors come from its client, and go back to it.
struct AttendJob : Job {
  std::vector<InputTensor> inputs;
  v1::ResultHeader results;

  // The rows that each sequence takes up in a padded tensor. 0 if the tensors are packed.
  int64_t padded_queries = 0;
  int64_t padded_keys = 0;
};

// INVALID_ARGUMENT names the field and its value. `ranks` is how many the service has.
absl::StatusOr<AttendJob> ParseAttend(const v1::AttendHeader& header, int ranks);

}  // namespace ringattn::coordinator

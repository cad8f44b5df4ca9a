// Validates an Attend header. Pure.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "ringattn/plan/valid_spec.h"
#include "ringattn/v1/ringattn.pb.h"

namespace ringattn::coordinator {

struct InputTensor {
  enum class Role { kQ, kK, kV, kQkv, kBias };

  std::string name;
  Role role = Role::kQ;
  int64_t bytes = 0;
};

struct AttendJob {
  internal::ValidSpec spec;  // Its bias is all zeros: the values go straight to the ranks.
  DType bias_dtype = DType::kF32;
  std::vector<InputTensor> inputs;
  v1::ResultHeader results;

  // The rows that each sequence takes up in a padded tensor. 0 if the tensors are packed.
  int64_t padded_queries = 0;
  int64_t padded_keys = 0;

  v1::Execution execution;
  std::vector<int> cp_group;
};

// INVALID_ARGUMENT names the field and its value. `ranks` is how many the service has.
absl::StatusOr<AttendJob> ParseAttend(const v1::AttendHeader& header, int ranks);

}  // namespace ringattn::coordinator

// The memory that a job takes on its ranks. Pure.
#pragma once

#include <cstdint>

#include "coordinator/requests/job.h"
#include "ringattn/plan/sharding.h"

namespace ringattn::coordinator {

// Of the rank that needs most.
struct Memory {
  int64_t bytes = 0;
  int64_t inbox_bytes = 0;  // The part of `bytes` that it receives into.
};

// `spec` is the job's own, in the precision that it will run in.
Memory MemoryOf(const Job& job, const internal::ValidSpec& spec, const internal::Layout& layout,
                DeviceKind device);

}  // namespace ringattn::coordinator

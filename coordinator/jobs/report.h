// Tells a client what really ran. Pure.
#pragma once

#include <span>

#include "coordinator/scheduling/scheduler.h"

namespace ringattn::coordinator {

// Of one attempt, less its timings. `computed` is each rank's last reply.
v1::Report ReportOf(const Job& job, const Reservation& reservation,
                    std::span<const internal::Computed> computed);

// The widest batch speaks for a call. Times add up over batches, even if they overlapped.
v1::Report MergeReports(std::span<const v1::Report> reports);

}  // namespace ringattn::coordinator

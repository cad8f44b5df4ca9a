// Runs attention jobs on a cluster, and compares them with the float64 reference.
#pragma once

#include <cstdint>

#include "tests/ringattn/cluster.h"
#include "tests/ringattn/random_jobs.h"

namespace ringattn::test {

// Runs the job twice, into outputs full of NaN. Expects the reference's values, the same bits both
// times, untouched gaps, and no more memory than ExecutorBytes gives.
void ExpectCorrect(Cluster& cluster, const Job& job, KernelKind kernel);

// The same for the jobs of seeds [first, first + count). It stops if one cannot run.
void ExpectCorrectSweep(Cluster& cluster, KernelKind kernel, uint64_t first, int count,
                        Job (*make)(uint64_t seed) = RandomJob);

}  // namespace ringattn::test

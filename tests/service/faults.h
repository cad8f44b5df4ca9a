// The fault tests, for CPU and GPU ranks alike.
#pragma once

#include "tests/service/harness.h"

namespace ringattn::test {

// Under a load of Encodes and Attends, each round kills or stops a random one of four ranks at a
// random moment, and then brings it back. Every call must give the right result, at least half of
// the faults must hit a job on several ranks, and some stopped ranks must wake during a later job.
// RINGATTN_FAULT_ROUNDS overrides `rounds`.
void RunFaultRounds(ServiceOptions options, int rounds, double tolerance);

// A rank whose device has a sticky error must exit, whether a job finds that or the end of an epoch
// does. The job must then run on the other rank, and a new worker must be able to join.
void BreakDevices(ServiceOptions options);

}  // namespace ringattn::test

// The coordinator's allocator, which is jemalloc in all builds but a sanitizer's.
//
// A full queue holds requests for seconds, among refusals that live for microseconds. Under that
// mix glibc's heap fragments, and goes on growing for minutes.
#pragma once

namespace ringattn::coordinator {

// Gives the system back what has been freed, which otherwise takes some seconds.
void ReleaseFreeMemory();

}  // namespace ringattn::coordinator

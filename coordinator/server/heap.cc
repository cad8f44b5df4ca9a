#include "coordinator/server/heap.h"

#ifdef RINGATTN_JEMALLOC
#include <jemalloc/jemalloc.h>

// Each call has a thread, so caches for threads would grow with the queue, and each arena to the
// most that it ever held. The background thread returns memory while the service is idle.
const char* malloc_conf = "narenas:1,tcache:false,background_thread:true";
#endif

namespace ringattn::coordinator {

void ReleaseFreeMemory() {
#ifdef RINGATTN_JEMALLOC
  static_assert(MALLCTL_ARENAS_ALL == 4096);
  mallctl("arena.4096.purge", nullptr, nullptr, nullptr, 0);
#endif
}

}  // namespace ringattn::coordinator

// What every job of one coordinator shares.
#pragma once

#include <atomic>
#include <cstdint>
#include <string>

#include "absl/strings/str_cat.h"
#include "absl/time/time.h"
#include "coordinator/cluster/membership.h"
#include "coordinator/cluster/stream_pool.h"
#include "coordinator/scheduling/backlog.h"
#include "coordinator/scheduling/batcher.h"
#include "coordinator/scheduling/contexts.h"
#include "coordinator/scheduling/prefixes.h"
#include "coordinator/scheduling/scheduler.h"
#include "coordinator/scheduling/turns.h"
#include "coordinator/server/metrics.h"
#include "daemon/address.h"

namespace ringattn::coordinator {

// What the ranks' data ports take over from the coordinator's own port.
struct DataPortOptions {
  daemon::Address coordinator = {.host = "127.0.0.1"};
  bool tls = false;
  absl::Duration idle_limit = absl::Seconds(60);
};

struct ClusterOptions {
  SchedulerOptions scheduler;
  MembershipOptions membership;
  ContextLimits contexts;
  DataPortOptions data_ports;
  absl::Duration turn_timeout = absl::Minutes(30);
  int64_t max_attempts = 3;                // Of one batch of an Encode.
  int64_t queue_bytes = int64_t{2} << 30;  // Of the Encode requests that are held at once.
  absl::Duration queue_timeout = absl::InfiniteDuration();
  bool log_jobs = false;  // Slow and failed jobs are logged in any case.
  absl::Duration slow_job = absl::Seconds(1);
};

struct Cluster {
  explicit Cluster(const ClusterOptions& chosen)
      : options(chosen), scheduler(chosen.scheduler), membership(chosen.membership, scheduler) {}

  // For a job.
  std::string NewId() { return absl::StrCat(membership.incarnation(), "-", ++ids); }

  v1::ServiceStatus Describe() const {
    v1::ServiceStatus status = membership.Describe();
    status.set_queued_jobs(status.queued_jobs() + batcher.queued());
    status.set_queued_seconds(backlog.seconds());
    return status;
  }

  const ClusterOptions options;
  Metrics metrics;
  Scheduler scheduler;
  Membership membership;
  StreamPool streams{std::bind_front(&Membership::OpenStream, &membership)};
  Turns turns;
  Batcher batcher;
  Backlog backlog{options.queue_timeout};
  std::atomic<int64_t> ids = 0;
  Quota request_bytes{options.queue_bytes, "--queue-memory"};
  Prefixes prefixes;
  Contexts contexts{options.contexts};  // Last, as its contexts use the rest.
};

}  // namespace ringattn::coordinator

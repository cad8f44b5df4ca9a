#include "coordinator/server/metrics.h"

#include <prometheus/counter.h>
#include <prometheus/histogram.h>
#include <prometheus/registry.h>
#include <prometheus/text_serializer.h>

#include <utility>
#include <vector>

#include "coordinator/cluster.h"
#include "coordinator/cluster/warnings.h"
#include "coordinator/server/call_guard.h"

namespace ringattn::coordinator {
namespace {

using prometheus::BuildCounter;
using prometheus::Registry;

prometheus::Family<prometheus::Counter>& Counters(Registry& registry, const char* name,
                                                  const char* help) {
  return BuildCounter().Name(name).Help(help).Register(registry);
}

prometheus::Family<prometheus::Gauge>& Gauges(Registry& registry, const char* name,
                                              const char* help) {
  return prometheus::BuildGauge().Name(name).Help(help).Register(registry);
}

void AddLoad(const Cluster& cluster, Registry& registry) {
  const auto gauge = [&](const char* name, const char* help, double value) {
    Gauges(registry, name, help).Add({}).Set(value);
  };
  const v1::ServiceStatus status = cluster.Describe();
  gauge("ringattn_ready", "1 while jobs can run.", status.ready());
  gauge("ringattn_calls", "Calls that are queued or running.", cluster.scheduler.counts().calls);
  gauge("ringattn_calls_limit", "--max-calls.", cluster.options.scheduler.max_calls);
  gauge("ringattn_queued_jobs", "Jobs that wait for ranks.", status.queued_jobs());
  gauge("ringattn_queued_seconds", "How long the ranks will take over the work that they have.",
        status.queued_seconds());
  gauge("ringattn_running_jobs", "Jobs that hold memory on ranks.", status.running_jobs());
  gauge("ringattn_contexts", "Resident contexts.", cluster.contexts.count());
  gauge("ringattn_ranks", "Live ranks that are not kept out.", status.ranks_size());
  gauge("ringattn_warnings", "Those that `ringattn status` prints.", status.warnings_size());
  gauge("ringattn_ranks_sharing_gpus", "Ranks whose GPU another uses.", SharedGpus(status).size());
  gauge("ringattn_expected_ranks", "--ranks.", status.expected_ranks());
  gauge("process_resident_memory_bytes", "The coordinator's.", ResidentBytes());

  auto& used = Gauges(registry, "ringattn_rank_memory_used_bytes", "Weights and jobs.");
  auto& budget = Gauges(registry, "ringattn_rank_memory_budget_bytes", "The most it may use.");
  for (const v1::Rank& rank : status.ranks()) {
    const prometheus::Labels labels = {{"rank", std::to_string(rank.rank())}};
    used.Add(labels).Set(rank.memory_used_bytes());
    budget.Add(labels).Set(rank.memory_budget_bytes());
  }
}

void AddHistory(const Membership::History& history, Registry& registry) {
  auto& lost = Counters(registry, "ringattn_lost_ranks_total", "Ranks that failed.");
  lost.Add({{"cause", "disconnected"}}).Increment(history.disconnected);
  lost.Add({{"cause", "stalled"}}).Increment(history.stalled);
  Counters(registry, "ringattn_recoveries_total", "Epochs that came up after a failure.")
      .Add({})
      .Increment(history.recoveries);
}

}  // namespace

struct Metrics::Families {
  Registry registry;
  prometheus::Family<prometheus::Counter>& calls =
      Counters(registry, "ringattn_calls_total", "Finished and refused calls, by gRPC code.");
  prometheus::Family<prometheus::Counter>& tokens =
      Counters(registry, "ringattn_tokens_total", "Of calls that succeeded.");
  prometheus::Family<prometheus::Counter>& prefixes =
      Counters(registry, "ringattn_prefixes_total", "Calls that found or computed their prefix.");
  prometheus::Counter& interruptions =
      Counters(registry, "ringattn_interrupted_jobs_total", "Attempts that lost their ranks.")
          .Add({});
  prometheus::Family<prometheus::Histogram>& seconds =
      prometheus::BuildHistogram()
          .Name("ringattn_call_seconds")
          .Help("The latency of calls that succeeded, by phase.")
          .Register(registry);
};

Metrics::Metrics() : families_(std::make_unique<Families>()) {}
Metrics::~Metrics() = default;

void Metrics::CountCall(const char* method, const absl::StatusOr<v1::Report>& outcome) {
  const std::string code = absl::StatusCodeToString(outcome.status().code());
  families_->calls.Add({{"method", method}, {"code", code}}).Increment();
  if (!outcome.ok()) return;
  if (!outcome->prefix().empty()) {
    families_->prefixes.Add({{"outcome", outcome->prefix()}}).Increment();
  }
  const std::vector<double> bounds = {0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5,
                                      1,     2.5,    5,     10,   25,    50,   100, 250,  1000};
  const v1::Timings& timings = outcome->timings();
  for (const auto& [phase, ms] : {std::pair("queue", timings.queue_ms()),
                                  {"upload", timings.upload_ms()},
                                  {"compute", timings.compute_ms()},
                                  {"download", timings.download_ms()},
                                  {"total", timings.total_ms()}}) {
    families_->seconds.Add({{"method", method}, {"phase", phase}}, bounds).Observe(ms / 1000);
  }
}

void Metrics::CountTokens(const char* method, int64_t tokens) {
  families_->tokens.Add({{"method", method}}).Increment(tokens);
}

void Metrics::CountInterruption() { families_->interruptions.Increment(); }

std::string Metrics::Render(const Cluster& cluster) const {
  Registry present;  // A new one each time, so that a lost rank's series end.
  AddLoad(cluster, present);
  AddHistory(cluster.membership.history(), present);
  const prometheus::TextSerializer text;
  return text.Serialize(present.Collect()) + text.Serialize(families_->registry.Collect());
}

}  // namespace ringattn::coordinator

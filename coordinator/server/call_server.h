// Takes clients' calls. One that is refused gets no thread and is never read, so a flood costs
// little and cannot crowd out the admitted calls. Each of those gets a thread.
//
// gRPC's generated services would parse a request before any check could refuse it, so this is a
// generic one. On the wire, every kind of method is a stream both ways.
#pragma once

#include <grpcpp/server_builder.h>

#include <atomic>
#include <cstdint>
#include <functional>
#include <map>
#include <memory>
#include <string>

#include "absl/status/status.h"
#include "absl/time/time.h"
#include "coordinator/cluster.h"
#include "coordinator/server/call.h"
#include "coordinator/server/credentials.h"
#include "coordinator/server/pollers.h"

namespace ringattn::coordinator {

struct Method {
  std::function<absl::Status(Cluster&, Call&)> serve;
  const char* job = nullptr;  // If it needs a place in the queue, its name in logs and metrics.
};

using Methods = std::map<std::string, Method>;  // By path.

class CallServer {
 public:
  CallServer(Cluster& cluster, Methods methods, const BearerToken& token, absl::Duration idle_limit,
             int64_t max_bytes, Pollers& pollers);

  void Register(grpc::ServerBuilder& builder);
  // Once the gRPC server has started.
  void Start();
  void Tick(absl::Time now);

 private:
  void Listen();
  absl::Status Admit(const std::shared_ptr<CallStream>& stream);

  Cluster& cluster_;
  const Methods methods_;
  const BearerToken& token_;
  CallGuard guard_;
  grpc::AsyncGenericService service_;
  Pollers& pollers_;
  std::atomic<int64_t> call_threads_ = 0;
  std::atomic<bool> any_cancelled_ = false;  // Since the last tick.
};

}  // namespace ringattn::coordinator

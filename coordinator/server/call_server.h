// Takes clients' calls. One that is refused gets no thread and is never read, so a flood costs
// little and cannot crowd out the admitted calls. Each of those gets a thread.
#pragma once

#include <grpcpp/completion_queue.h>
#include <grpcpp/server_builder.h>

#include <atomic>
#include <cstdint>
#include <memory>
#include <string>
#include <thread>
#include <vector>

#include "absl/status/status.h"
#include "absl/time/time.h"
#include "coordinator/cluster.h"
#include "coordinator/server/call.h"

namespace ringattn::coordinator {

struct Method {
  const char* path;
  absl::Status (*serve)(Cluster&, Call&);
  const char* job = nullptr;  // If it needs a place in the queue, its name in logs and metrics.
};

class CallServer {
 public:
  CallServer(Cluster& cluster, std::string token, absl::Duration idle_limit, int64_t max_bytes);
  // After the gRPC server's.
  ~CallServer();

  // Each service is a list of its methods.
  void Register(const std::vector<std::vector<Method>>& services, grpc::ServerBuilder& builder);
  // Once the gRPC server has started.
  void Start();
  void Tick(absl::Time now);

 private:
  class Service;

  void Listen(Service& service, int index);
  absl::Status Admit(const Method& method, const std::shared_ptr<CallStream>& stream);

  Cluster& cluster_;
  const std::string token_;
  CallGuards guards_;
  std::vector<std::unique_ptr<Service>> services_;
  std::unique_ptr<grpc::ServerCompletionQueue> queue_;
  std::atomic<int64_t> call_threads_ = 0;
  std::atomic<bool> any_cancelled_ = false;  // Since the last tick.
  std::vector<std::jthread> pollers_;
};

}  // namespace ringattn::coordinator

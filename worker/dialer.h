// A worker's connections to its coordinator. Each new one takes the credentials' files as they are
// then, so that replacing them needs no restart.
#pragma once

#include <grpcpp/channel.h>
#include <grpcpp/client_context.h>

#include <memory>
#include <string>

#include "absl/status/statusor.h"
#include "absl/synchronization/mutex.h"
#include "worker/options.h"

namespace ringattn::worker {

// Each field of `paths` names the file that holds it.
absl::StatusOr<Credentials> ReadCredentials(const Credentials& paths);

// For any thread.
class Dialer {
 public:
  explicit Dialer(const Options& options) : options_(options) {}

  // A new connection, for the Join of `context`.
  std::shared_ptr<grpc::Channel> ForJoin(grpc::ClientContext& context);
  // The one that task streams share, so that no heartbeat waits behind a tensor. They bear the
  // last Join's token, which the coordinator takes from this host for as long as that call lasts.
  std::shared_ptr<grpc::Channel> ForTasks(grpc::ClientContext& context);

 private:
  std::shared_ptr<grpc::Channel> Dial() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  void Authorize(grpc::ClientContext& context) const ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);

  const Options& options_;
  absl::Mutex mutex_;
  Credentials last_read_ ABSL_GUARDED_BY(mutex_);  // It serves while a file is away.
  std::string token_ ABSL_GUARDED_BY(mutex_);
  std::shared_ptr<grpc::Channel> tasks_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace ringattn::worker

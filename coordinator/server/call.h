// One client's call, as its own thread sees it. gRPC hands its messages over unparsed, and only
// when asked.
#pragma once

#include <grpcpp/generic/async_generic_service.h>

#include <atomic>

#include "absl/status/statusor.h"
#include "coordinator/scheduling/lease.h"
#include "coordinator/server/call_guard.h"
#include "coordinator/server/pollers.h"
#include "google/protobuf/message.h"

namespace ringattn::coordinator {

// Ends a call at once, from any thread. Its client gets `status`.
void CancelWith(grpc::ServerContextBase& context, const absl::Status& status);

struct CallStream {
  explicit CallStream(Pollers& own) : pollers(own) {}

  Pollers& pollers;
  grpc::GenericServerContext context;
  grpc::GenericServerAsyncReaderWriter messages{&context};
  std::shared_ptr<Requester> requester;  // From its admission on.
  std::atomic<bool> cancelled = false;
  bool finished = false;  // Its status has been sent.
};

class Call {
 public:
  // A job has a name, and a `place` in the queue. Other calls have neither.
  Call(CallStream& stream, CallGuard& guard, const char* job, Lease place);

  const grpc::ServerContext& context() const { return stream_.context; }
  const std::shared_ptr<Requester>& requester() const { return stream_.requester; }
  const char* job() const { return job_; }
  void LeaveQueue() { place_.reset(); }

  // Not OK once the client has cancelled, or its deadline has passed.
  absl::Status Wanted() const;

  // False at the end of the client's stream.
  absl::StatusOr<bool> Read(google::protobuf::Message& request);
  // For a method that takes one request.
  absl::Status ReadOne(google::protobuf::Message& request);

  absl::Status Write(const google::protobuf::Message& response);
  // Ends the call well, in the same packet.
  absl::Status WriteLast(const google::protobuf::Message& response);

  Lease response_memory;  // Kept until the call ends.

 private:
  // Whether the operation succeeded.
  bool Await(bool reading, absl::FunctionRef<void(void* tag)> start);
  absl::Status CheckAndParse(grpc::ByteBuffer& buffer, google::protobuf::Message& request) const;
  absl::Status Send(const google::protobuf::Message& response, bool last);
  absl::Status Ended() const;

  CallStream& stream_;
  CallGuard::Entry guard_;
  const char* const job_;
  Lease place_;
};

}  // namespace ringattn::coordinator

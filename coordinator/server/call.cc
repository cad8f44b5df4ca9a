#include "coordinator/server/call.h"

#include <grpc/grpc.h>
#include <grpcpp/impl/codegen/proto_utils.h>

#include <utility>

#include "base/status_macros.h"
#include "coordinator/requests/footprint.h"
#include "daemon/log.h"

namespace ringattn::coordinator {
namespace {

using google::protobuf::Message;
using Codec = grpc::SerializationTraits<Message>;

// How early a client's cancellation at its own deadline may seem to come.
constexpr absl::Duration kDeadlineSlack = absl::Milliseconds(5);

absl::Status Parse(grpc::ByteBuffer& buffer, Message& request) {
  if (Codec::Deserialize(&buffer, &request).ok()) return absl::OkStatus();
  return absl::InvalidArgumentError("the request is not a valid " + request.GetTypeName());
}

}  // namespace

void CancelWith(grpc::ServerContextBase& context, const absl::Status& status) {
  grpc_call_cancel_with_status(context.c_call(), static_cast<grpc_status_code>(status.code()),
                               absl::StrCat(status.message()).c_str(), nullptr);
}

Call::Call(CallStream& stream, CallGuard& guard, const char* job, Lease place)
    : stream_(stream),
      guard_(
          guard,
          [this](const absl::Status& cause) {
            if (absl::IsCancelled(cause)) {
              daemon::Log("ending a call from ", context().peer(), ": ", cause.message());
            }
            CancelWith(stream_.context, cause);
          },
          stream.requester),
      job_(job),
      place_(std::move(place)) {}

absl::Status Call::Ended() const {
  RETURN_IF_ERROR(guard_.status());
  if (absl::Now() + kDeadlineSlack >= absl::FromChrono(context().deadline())) {
    return absl::DeadlineExceededError("the call's deadline has passed");
  }
  return absl::CancelledError("the call was cancelled");
}

absl::Status Call::Wanted() const { return stream_.cancelled ? Ended() : absl::OkStatus(); }

bool Call::Await(bool reading, absl::FunctionRef<void(void*)> start) {
  guard_.BeginWait(absl::Now(), reading);
  const bool succeeded = stream_.pollers.Await(start);
  guard_.EndWait();
  return succeeded;
}

absl::StatusOr<bool> Call::Read(Message& request) {
  grpc::ByteBuffer buffer;
  const bool read =
      Await(/*reading=*/true, [&](void* tag) { stream_.messages.Read(&buffer, tag); });
  if (!read) {
    guard_.EndInput();
    // The news of a cancellation may come after the read that it ended.
    if (grpc_call_failed_before_recv_message(stream_.context.c_call()) != 0) return Ended();
    RETURN_IF_ERROR(Wanted());
    return false;
  }
  RETURN_IF_ERROR(buffer.Length() > kHarmlessBytes ? CheckAndParse(buffer, request)
                                                   : Parse(buffer, request));
  return true;
}

// One at a time, as each takes several times its size, and cannot be stopped once it has begun.
absl::Status Call::CheckAndParse(grpc::ByteBuffer& buffer, Message& request) const {
  ABSL_CONST_INIT static absl::Mutex mutex(absl::kConstInit);
  const absl::MutexLock lock(&mutex);
  RETURN_IF_ERROR(Wanted());
  grpc::Slice whole;
  if (!buffer.DumpToSingleSlice(&whole).ok()) return Ended();
  buffer = grpc::ByteBuffer(&whole, 1);
  RETURN_IF_ERROR(CheckFootprint({reinterpret_cast<const char*>(whole.begin()), whole.size()},
                                 *request.GetDescriptor()));
  return Parse(buffer, request);
}

absl::Status Call::ReadOne(Message& request) {
  ASSIGN_OR_RETURN(const bool read, Read(request));
  guard_.EndInput();
  return read ? absl::OkStatus() : absl::InvalidArgumentError("the call has no request");
}

absl::Status Call::Send(const Message& response, bool last) {
  grpc::ByteBuffer buffer;
  if (bool owned = false; !Codec::Serialize(response, &buffer, &owned).ok()) {
    return absl::InternalError("the response cannot be serialised");
  }
  const bool written = Await(/*reading=*/false, [&](void* tag) {
    stream_.finished = last;
    if (last) return stream_.messages.WriteAndFinish(buffer, {}, grpc::Status::OK, tag);
    stream_.messages.Write(buffer, tag);
  });
  return written ? absl::OkStatus() : Ended();
}

absl::Status Call::Write(const Message& response) { return Send(response, /*last=*/false); }

absl::Status Call::WriteLast(const Message& response) { return Send(response, /*last=*/true); }

}  // namespace ringattn::coordinator

#include "tests/service/raw_calls.h"

#include <grpcpp/create_channel.h>
#include <grpcpp/generic/generic_stub.h>
#include <grpcpp/security/credentials.h>

#include "absl/time/clock.h"
#include "base/status_macros.h"
#include "tests/service/harness.h"

namespace ringattn::test {

struct RawCall::State {
  // Whether the one pending operation succeeded.
  bool Await() {
    void* tag = nullptr;
    bool succeeded = false;
    return queue.Next(&tag, &succeeded) && succeeded;
  }

  grpc::CompletionQueue queue;
  grpc::ClientContext context;
  std::unique_ptr<grpc::GenericClientAsyncReaderWriter> stream;
  bool finished = false;
};

RawCall::RawCall(const std::string& address, const std::string& method,
                 const client::Credentials& identity)
    : state_(std::make_unique<State>()) {
  grpc::ChannelArguments arguments;
  arguments.SetInt(GRPC_ARG_ENABLE_HTTP_PROXY, 0);
  arguments.SetInt(GRPC_ARG_USE_LOCAL_SUBCHANNEL_POOL, 1);
  const auto credentials =
      identity.authority.empty()
          ? grpc::InsecureChannelCredentials()
          : grpc::SslCredentials({identity.authority, identity.key, identity.certificate});
  grpc::GenericStub stub(grpc::CreateCustomChannel(address, credentials, arguments));
  if (!identity.token.empty()) {
    state_->context.AddMetadata("authorization", "Bearer " + identity.token);
  }
  state_->context.set_deadline(absl::ToChronoTime(absl::Now() + 2 * kLongEnough));
  state_->stream = stub.PrepareCall(&state_->context, method, &state_->queue);
  state_->stream->StartCall(this);
  state_->Await();
}

RawCall::~RawCall() {
  if (state_->finished) return;
  state_->context.TryCancel();
  Finish().IgnoreError();
}

RawCall& RawCall::Send(const std::string& message) {
  const grpc::Slice slice(message);
  state_->stream->Write(grpc::ByteBuffer(&slice, 1), this);
  state_->Await();
  return *this;
}

RawCall& RawCall::SendHeader(const v1::AttendHeader& header) {
  v1::AttendRequest request;
  *request.mutable_header() = header;
  return Send(request.SerializeAsString());
}

RawCall& RawCall::SendChunk(const std::string& tensor, const std::string& data) {
  v1::AttendRequest request;
  request.mutable_chunk()->set_tensor(tensor);
  request.mutable_chunk()->set_data(data);
  return Send(request.SerializeAsString());
}

absl::StatusOr<std::vector<std::string>> RawCall::Finish() {
  state_->finished = true;
  state_->stream->WritesDone(this);
  state_->Await();
  std::vector<std::string> responses;
  while (true) {
    grpc::ByteBuffer buffer;
    state_->stream->Read(&buffer, this);
    grpc::Slice slice;
    if (!state_->Await() || !buffer.DumpToSingleSlice(&slice).ok()) break;
    responses.emplace_back(slice.begin(), slice.end());
  }
  grpc::Status status;
  state_->stream->Finish(&status, this);
  state_->Await();
  if (status.ok()) return responses;
  return absl::Status(static_cast<absl::StatusCode>(status.error_code()), status.error_message());
}

absl::StatusOr<bool> IsServing(const std::string& address) {
  ASSIGN_OR_RETURN(const auto responses,
                   RawCall(address, "/grpc.health.v1.Health/Check").Send("").Finish());
  return responses.at(0) == "\x08\x01";  // Field 1 is SERVING.
}

}  // namespace ringattn::test

#include "ringattn/client.h"

#include <grpcpp/client_context.h>
#include <grpcpp/create_channel.h>
#include <grpcpp/security/credentials.h>
#include <grpcpp/support/channel_arguments.h>

#include <algorithm>
#include <cstring>
#include <optional>

#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "absl/time/clock.h"
#include "base/status_macros.h"
#include "client/cpp/results.h"
#include "client/cpp/routes.h"
#include "ringattn/v1/ringattn.grpc.pb.h"

namespace ringattn::client {
namespace {

constexpr size_t kChunkBytes = size_t{2} << 20;
constexpr int kMaxAttempts = 3;
// For the coordinator to learn of the loss, too.
constexpr absl::Duration kReplayDelay = absl::Milliseconds(100);

absl::Status FromGrpc(const grpc::Status& status) {
  return {static_cast<absl::StatusCode>(status.error_code()), status.error_message()};
}

// gRPC aborts the process on some of these.
absl::Status Check(const Credentials& credentials) {
  if (!std::ranges::all_of(credentials.token, absl::ascii_isgraph)) {
    return absl::InvalidArgumentError("the token must be one word of printable ASCII characters");
  }
  if (credentials.certificate.empty() != credentials.key.empty() ||
      (!credentials.key.empty() && credentials.authority.empty())) {
    return absl::InvalidArgumentError("mutual TLS needs an authority, a certificate and a key");
  }
  for (const auto* pem : {&credentials.authority, &credentials.certificate, &credentials.key}) {
    if (!pem->empty() && !absl::StrContains(*pem, "-----BEGIN ")) {
      return absl::InvalidArgumentError("an authority, a certificate or a key is not PEM text");
    }
  }
  return absl::OkStatus();
}

// One call's context, with its token, its deadline and its cancellation.
class Call {
 public:
  Call(const std::string& token, const CallOptions& options)
      : options_(options), on_stop_(options.stop, [this] { context_.TryCancel(); }) {
    if (!token.empty()) context_.AddMetadata("authorization", "Bearer " + token);
    if (options.timeout != absl::InfiniteDuration()) {
      context_.set_deadline(absl::ToChronoTime(absl::Now() + options.timeout));
    }
  }

  grpc::ClientContext* context() { return &context_; }

  // For any thread.
  absl::Status Wanted() const {
    if (options_.stop.stop_requested()) return absl::CancelledError("the call was cancelled");
    if (absl::Now() < absl::FromChrono(context_.deadline())) return absl::OkStatus();
    return absl::DeadlineExceededError("the call's deadline has passed");
  }

  // Reads a stream to its end, and hands `take` every response but progress and the report.
  template <typename Response, typename Stream, typename Take>
  absl::Status Read(Stream& stream, v1::Report& report, Take take) {
    absl::Status taken;
    bool reported = false;
    Response response;
    while (taken.ok() && stream.Read(&response)) {
      if (response.has_report()) {
        report = response.report();
        reported = true;
      } else if (!response.has_progress()) {
        taken = take(response);
      } else if (options_.on_progress) {
        options_.on_progress(response.progress().done(), response.progress().total());
      }
    }
    if (!taken.ok()) context_.TryCancel();
    taken.Update(FromGrpc(stream.Finish()));
    if (!reported) taken.Update(BadReply("no report"));
    return taken;
  }

 private:
  const CallOptions& options_;
  grpc::ClientContext context_;
  std::stop_callback<std::function<void()>> on_stop_;
};

// Copies fp32 rows into a result of `rows` rows, whose width the first block sets.
absl::Status PlaceRows(int64_t rows, int64_t first, int width, const void* data, size_t bytes,
                       EncodeResult& result) {
  if (result.width == 0 && width > 0) {
    result.width = width;
    result.values.resize(rows * width);
  }
  if (width <= 0 || width != result.width || first < 0 || first > rows ||
      bytes > (rows - first) * width * sizeof(float)) {
    return BadReply(absl::StrCat("rows outside the result, from row ", first));
  }
  if (bytes > 0) std::memcpy(result.values.data() + first * width, data, bytes);
  return absl::OkStatus();
}

// The coordinator makes the same checks of the chunks that it relays.
absl::Status CheckSizes(const v1::AttendHeader& header, const TensorBytes& tensors) {
  for (const v1::TensorInfo& info : header.tensors()) {
    const auto given = tensors.find(info.name());
    const size_t bytes = given == tensors.end() ? 0 : given->second.size();
    if (bytes != BytesOf(info) || given == tensors.end()) {
      return absl::InvalidArgumentError(
          absl::StrCat(info.name(), " has ", bytes, " bytes, but its shape needs ", BytesOf(info)));
    }
  }
  if (std::ssize(tensors) == header.tensors_size()) return absl::OkStatus();
  return absl::InvalidArgumentError("there are bytes of a tensor that the header lacks");
}

// One attempt at an Attend. A write that fails is passed over: the call's status then says why.
class AttendCall {
 public:
  AttendCall(Call& call, v1::RingAttention::Stub& stub, Router& router, const TensorBytes& tensors,
             v1::Route asked)
      : call_(call),
        router_(router),
        tensors_(tensors),
        asked_(asked),
        stream_(stub.Attend(call.context())) {}

  absl::StatusOr<AttendResult> Run(const v1::AttendHeader& header) {
    v1::AttendRequest request;
    *request.mutable_header() = header;
    request.mutable_header()->set_want_plan(Router::WantsPlan(asked_, tensors_));
    if (stream_->Write(request) && !request.header().want_plan()) Upload();
    RETURN_IF_ERROR(call_.Read<v1::AttendResponse>(
        *stream_, result_.report, [&](const v1::AttendResponse& reply) {
          return reply.has_plan() ? Follow(header, reply.plan()) : Collect(reply);
        }));
    if (transfer_ != nullptr) {
      RETURN_IF_ERROR(transfer_->Finish());
      FillPadding(*plan_, result_);
    } else if (received_["out"] != result_.out.data.size() ||
               received_["lse"] != result_.lse.data.size()) {
      return BadReply("less of a tensor than it described");
    }
    return std::move(result_);
  }

 private:
  absl::Status Follow(const v1::AttendHeader& header, const v1::TransferPlan& plan) {
    if (plan_) return BadReply("a second plan");
    RETURN_IF_ERROR(CheckSizes(header, tensors_));
    const TransferJob job = {plan_.emplace(plan), tensors_, result_,
                             [this] { return call_.Wanted(); }};
    ASSIGN_OR_RETURN(Router::Choice choice, router_.Choose(asked_, job));
    transfer_ = std::move(choice.transfer);
    v1::AttendRequest request;
    request.set_route(choice.route);
    if (stream_->Write(request) && transfer_ == nullptr) Upload();
    return absl::OkStatus();
  }

  void Upload() {
    v1::AttendRequest request;
    for (const auto& [name, bytes] : tensors_) {
      request.mutable_chunk()->set_tensor(name);
      for (size_t at = 0; at < bytes.size(); at += kChunkBytes) {
        request.mutable_chunk()->set_data(bytes.data() + at,
                                          std::min(kChunkBytes, bytes.size() - at));
        if (!stream_->Write(request)) return;
      }
    }
    stream_->WritesDone();
  }

  absl::Status Collect(const v1::AttendResponse& response) {
    if (transfer_ != nullptr) return absl::OkStatus();
    RETURN_IF_ERROR(AllocateResults(response.header(), result_));
    const v1::Chunk& chunk = response.chunk();
    const Tensor* tensor = FindResult(result_, chunk.tensor());
    if (tensor == nullptr) return absl::OkStatus();
    size_t& received = received_[chunk.tensor()];
    if (received + chunk.data().size() > tensor->data.size()) {
      return BadReply("more of a tensor than it described");
    }
    std::memcpy(tensor->data.data() + received, chunk.data().data(), chunk.data().size());
    received += chunk.data().size();
    return absl::OkStatus();
  }

  Call& call_;
  Router& router_;
  const TensorBytes& tensors_;
  const v1::Route asked_;
  const std::unique_ptr<grpc::ClientReaderWriter<v1::AttendRequest, v1::AttendResponse>> stream_;
  AttendResult result_;
  std::map<std::string, size_t> received_;
  std::optional<v1::TransferPlan> plan_;
  std::unique_ptr<Transfer> transfer_;
};

}  // namespace

struct Client::Connection {
  explicit Connection(const std::string& address) : router(address) {}

  Router router;
  absl::Status fault;  // Of the credentials. There is a stub only if it is OK.
  std::string token;
  std::unique_ptr<v1::RingAttention::Stub> stub;
};

Client::Client(const std::string& address, const Credentials& credentials)
    : connection_(std::make_shared<Connection>(address)) {
  connection_->fault = Check(credentials);
  if (!connection_->fault.ok()) return;
  connection_->token = credentials.token;
  const auto security =
      credentials.authority.empty()
          ? grpc::InsecureChannelCredentials()
          : grpc::SslCredentials({credentials.authority, credentials.key, credentials.certificate});
  grpc::ChannelArguments arguments;
  arguments.SetMaxReceiveMessageSize(-1);  // A tokenizer can pass the default of 4 MiB.
  arguments.SetInt(GRPC_ARG_ENABLE_HTTP_PROXY, 0);
  // Find a service that is still starting soon after it listens.
  arguments.SetInt(GRPC_ARG_INITIAL_RECONNECT_BACKOFF_MS, 100);
  arguments.SetInt(GRPC_ARG_MAX_RECONNECT_BACKOFF_MS, 2000);
  connection_->stub =
      v1::RingAttention::NewStub(grpc::CreateCustomChannel(address, security, arguments));
}

absl::StatusOr<EncodeResult> Client::Encode(const v1::EncodeRequest& request,
                                            const CallOptions& options) const {
  int64_t tokens = 0;
  int64_t vectors = 0;
  for (const v1::Sequence& sequence : request.sequences()) {
    tokens += sequence.ids_size();
    vectors += std::max(sequence.spans_size(), 1);
  }

  RETURN_IF_ERROR(connection_->fault);
  Call call(connection_->token, options);
  EncodeResult result;
  const auto stream = connection_->stub->Encode(call.context(), request);
  const absl::Status status =
      call.Read<v1::EncodeResponse>(*stream, result.report, [&](const v1::EncodeResponse& reply) {
        if (reply.has_embeddings()) {
          const v1::Embeddings& block = reply.embeddings();
          return PlaceRows(vectors, block.first_vector(), block.width(), block.values().data(),
                           block.values_size() * sizeof(float), result);
        }
        if (reply.has_hidden()) {
          const v1::HiddenRows& block = reply.hidden();
          return PlaceRows(tokens, block.first_token(), block.width(), block.data().data(),
                           block.data().size(), result);
        }
        return absl::OkStatus();
      });
  if (!status.ok()) return status;
  return result;
}

absl::StatusOr<AttendResult> Client::Attend(const v1::AttendHeader& header,
                                            const TensorBytes& tensors,
                                            const CallOptions& options) const {
  RETURN_IF_ERROR(connection_->fault);
  if (!v1::Route_IsValid(options.route)) {
    return absl::InvalidArgumentError(absl::StrCat("route is ", options.route, ", which is none"));
  }
  const absl::Time deadline = absl::Now() + options.timeout;
  CallOptions remaining = options;
  for (int attempt = 1;; ++attempt) {
    Call call(connection_->token, remaining);
    absl::StatusOr<AttendResult> result =
        AttendCall(call, *connection_->stub, connection_->router, tensors, options.route)
            .Run(header);
    if (!absl::IsUnavailable(result.status()) || attempt == kMaxAttempts) return result;
    absl::SleepFor(kReplayDelay);
    remaining.timeout = deadline - absl::Now();
  }
}

absl::StatusOr<v1::Model> Client::GetModel(const v1::GetModelRequest& request,
                                           const CallOptions& options) const {
  RETURN_IF_ERROR(connection_->fault);
  Call call(connection_->token, options);
  v1::Model model;
  const grpc::Status status = connection_->stub->GetModel(call.context(), request, &model);
  if (!status.ok()) return FromGrpc(status);
  return model;
}

absl::StatusOr<v1::ServiceStatus> Client::GetStatus(const CallOptions& options) const {
  RETURN_IF_ERROR(connection_->fault);
  Call call(connection_->token, options);
  v1::ServiceStatus reply;
  const grpc::Status status = connection_->stub->GetStatus(call.context(), {}, &reply);
  if (!status.ok()) return FromGrpc(status);
  return reply;
}

}  // namespace ringattn::client

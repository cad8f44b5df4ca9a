#include "ringattn/client.h"

#include <grpcpp/create_channel.h>
#include <grpcpp/security/credentials.h>
#include <grpcpp/support/channel_arguments.h>

#include <algorithm>
#include <atomic>
#include <cstring>
#include <optional>
#include <random>
#include <type_traits>

#include "absl/strings/ascii.h"
#include "absl/strings/cord.h"
#include "absl/strings/match.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "absl/time/clock.h"
#include "base/status_macros.h"
#include "client/cpp/call.h"
#include "client/cpp/results.h"
#include "client/cpp/retry.h"
#include "client/cpp/routes.h"
#include "client/cpp/tensor_call.h"
#include "ringattn/v1/ringattn.grpc.pb.h"

namespace ringattn::client {
namespace {

std::string RandomName() {
  std::random_device random;
  std::string name;
  for (int word = 0; word < 4; ++word) absl::StrAppend(&name, absl::Hex(random(), absl::kZeroPad8));
  return name;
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

absl::Status NotInRelease(const char* field) {
  return absl::UnimplementedError(
      absl::StrCat(field, " is set, but the service is of a release that takes none"));
}

// A service of release 0.1.0 ignores the fields that it does not know, and reports no weights.
absl::Status CheckObeyed(const v1::EncodeRequest& request, const v1::Report& report) {
  if (!report.weights().empty()) return absl::OkStatus();
  if (!request.layers().empty()) return NotInRelease("layers");
  if (!request.prefix_ids().empty()) return NotInRelease("prefix_ids");
  if (std::ranges::any_of(request.sequences(), &v1::Sequence::token_types_size)) {
    return NotInRelease("token_types");
  }
  return absl::OkStatus();
}

absl::Status CheckRoute(v1::Route route) {
  if (v1::Route_IsValid(route)) return absl::OkStatus();
  return absl::InvalidArgumentError(absl::StrCat("route is ", route, ", which is none"));
}

// Calls `run` with whether to ask for a plan. A service of an earlier release has none for
// contexts.
template <typename Run>
auto OnContext(v1::Route asked, const TensorBytes& tensors, Run run) -> decltype(run(true)) {
  RETURN_IF_ERROR(CheckRoute(asked));
  const bool planned = Router::WantsPlan(asked, tensors);
  auto result = run(planned);
  const bool unknown = absl::IsUnimplemented(result.status());
  return planned && unknown && asked == v1::ROUTE_UNSPECIFIED ? run(false) : result;
}

}  // namespace

std::optional<absl::Duration> RetryAfter(const absl::Status& status) {
  const std::string text(status.GetPayload(kPushback).value_or(absl::Cord()));
  int64_t milliseconds = 0;
  if (!absl::SimpleAtoi(text, &milliseconds) || milliseconds < 0) {
    return std::nullopt;
  }
  return absl::Milliseconds(milliseconds);
}

absl::StatusOr<v1::BlockMask> PackBlockMask(std::span<const uint8_t> kept, int heads,
                                            int64_t query_blocks, int64_t key_blocks,
                                            int block_size) {
  if (std::min<int64_t>({heads, query_blocks, key_blocks}) < 0 ||
      1.0 * heads * query_blocks * key_blocks != static_cast<double>(kept.size())) {
    return absl::InvalidArgumentError(absl::StrCat("block_mask has ", kept.size(),
                                                   " values, but its shape is [", heads, ", ",
                                                   query_blocks, ", ", key_blocks, "]"));
  }
  v1::BlockMask mask;
  mask.set_block_size(block_size);
  for (const int64_t size : {int64_t{heads}, query_blocks, key_blocks}) mask.add_shape(size);
  std::string& bits = *mask.mutable_bits();
  for (int64_t column = 0; const uint8_t value : kept) {
    if (column % 8 == 0) bits.push_back(0);
    if (value != 0) bits.back() |= static_cast<char>(1 << column % 8);
    if (++column == key_blocks) column = 0;
  }
  return mask;
}

struct Client::Connection {
  enum class Repeat : bool { kNever, kAfterLoss };

  explicit Connection(const std::string& address) : router(address) {}

  // `attempt` takes a Call, and returns a StatusOr.
  template <typename Attempt>
  std::invoke_result_t<Attempt, Call&> Run(const CallOptions& options, Repeat repeat,
                                           Attempt attempt) {
    RETURN_IF_ERROR(fault);
    for (Retry retry(options);;) {
      Call call(name, token, options, retry.deadline());
      auto result = attempt(call);
      const absl::Status& status = result.status();
      if (!IsUnreachable(status) && !absl::IsDeadlineExceeded(status) &&
          !absl::StrContains(status.message(), "shutting down")) {
        was_reached = true;
      }
      if (!absl::IsUnavailable(status) || repeat == Repeat::kNever || !was_reached ||
          !retry.Wait(status, /*is_local=*/status != call.end())) {
        return result;
      }
      RETURN_IF_ERROR(call.Wanted());
    }
  }

  template <typename Request, typename Reply>
  absl::StatusOr<Reply> Ask(grpc::Status (v1::RingAttention::Stub::*method)(grpc::ClientContext*,
                                                                            const Request&, Reply*),
                            const Request& request, const CallOptions& options, Repeat repeat) {
    return Run(options, repeat, [&](Call& call) -> absl::StatusOr<Reply> {
      Reply reply;
      RETURN_IF_ERROR(call.End((*stub.*method)(call.context(), request, &reply)));
      return reply;
    });
  }

  const std::string name = RandomName();
  // Until a call has found a working service, the address may well be wrong.
  std::atomic<bool> was_reached = false;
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
  arguments.SetInt(GRPC_ARG_USE_LOCAL_SUBCHANNEL_POOL, 1);  // Each has a connection of its own.
  // Find a service soon after it listens, perhaps on another host of the same name.
  arguments.SetInt(GRPC_ARG_INITIAL_RECONNECT_BACKOFF_MS, 100);
  arguments.SetInt(GRPC_ARG_MAX_RECONNECT_BACKOFF_MS, 500);
  arguments.SetInt(GRPC_ARG_DNS_MIN_TIME_BETWEEN_RESOLUTIONS_MS, 1000);
  // Notice within 20 s of a call that the coordinator's host, or the link to it, is gone.
  arguments.SetInt(GRPC_ARG_KEEPALIVE_TIME_MS, 10'000);
  arguments.SetInt(GRPC_ARG_KEEPALIVE_TIMEOUT_MS, 10'000);
  arguments.SetInt(GRPC_ARG_HTTP2_MAX_PINGS_WITHOUT_DATA, 0);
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

  const auto place = [&](const v1::EncodeResponse& reply, EncodeResult& result) {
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
  };
  // Each attempt has a result of its own, so none holds rows of two models.
  const auto attempt = [&](Call& call) -> absl::StatusOr<EncodeResult> {
    EncodeResult result;
    const auto stream = connection_->stub->Encode(call.context(), request);
    RETURN_IF_ERROR(call.Read<v1::EncodeResponse>(
        *stream, result.report,
        [&](const v1::EncodeResponse& reply) { return place(reply, result); }));
    RETURN_IF_ERROR(CheckObeyed(request, result.report));
    return result;
  };
  return connection_->Run(options, Connection::Repeat::kAfterLoss, attempt);
}

absl::StatusOr<AttendResult> Client::Attend(const v1::AttendHeader& header,
                                            const TensorBytes& tensors,
                                            const CallOptions& options) const {
  RETURN_IF_ERROR(CheckRoute(options.route));
  v1::AttendHeader sent = header;
  sent.set_want_plan(Router::WantsPlan(options.route, tensors));
  const auto attempt = [&](Call& call) {
    return TensorCall<v1::AttendRequest>(call, connection_->stub->Attend(call.context()),
                                         connection_->router, tensors, options.route)
        .Run(sent, sent.want_plan());
  };
  ASSIGN_OR_RETURN(AttendResult result,
                   connection_->Run(options, Connection::Repeat::kAfterLoss, attempt));
  if (header.has_block_mask() && !result.report.has_density()) return NotInRelease("block_mask");
  return result;
}

absl::StatusOr<v1::Context> Client::CreateContext(const v1::CreateContextRequest& request,
                                                  const CallOptions& options) const {
  return connection_->Ask(&v1::RingAttention::Stub::CreateContext, request, options,
                          Connection::Repeat::kAfterLoss);
}

absl::StatusOr<v1::Context> Client::AppendContext(const v1::ContextHeader& header,
                                                  const TensorBytes& tensors,
                                                  const CallOptions& options) const {
  v1::RingAttention::Stub* const stub = connection_->stub.get();
  const auto direct = [&](Call& call) -> absl::StatusOr<v1::Context> {
    TensorCall<v1::ContextRequest> append(call, stub->AppendContextDirect(call.context()),
                                          connection_->router, tensors, options.route);
    RETURN_IF_ERROR(append.Run(header, /*planned=*/true).status());
    return append.context();
  };
  const auto relayed = [&](Call& call) -> absl::StatusOr<v1::Context> {
    v1::Context context;
    const auto stream = stub->AppendContext(call.context(), &context);
    v1::ContextRequest request;
    *request.mutable_header() = header;
    if (stream->Write(request)) Upload<v1::ContextRequest>(tensors, *stream);
    RETURN_IF_ERROR(call.End(stream->Finish()));
    return context;
  };
  const auto repeat =
      header.has_position() ? Connection::Repeat::kAfterLoss : Connection::Repeat::kNever;
  return OnContext(options.route, tensors, [&](bool planned) {
    return connection_->Run(options, repeat,
                            [&](Call& call) { return planned ? direct(call) : relayed(call); });
  });
}

absl::StatusOr<AttendResult> Client::AttendContext(const v1::ContextHeader& header,
                                                   const TensorBytes& tensors,
                                                   const CallOptions& options) const {
  v1::RingAttention::Stub* const stub = connection_->stub.get();
  const auto run = [&](bool planned) {
    return connection_->Run(options, Connection::Repeat::kAfterLoss, [&](Call& call) {
      auto stream =
          planned ? stub->AttendContextDirect(call.context()) : stub->AttendContext(call.context());
      return TensorCall<v1::ContextRequest>(call, std::move(stream), connection_->router, tensors,
                                            options.route)
          .Run(header, planned);
    });
  };
  return OnContext(options.route, tensors, run);
}

absl::Status Client::DropContext(const std::string& id, const CallOptions& options) const {
  v1::DropContextRequest request;
  request.set_context(id);
  return connection_
      ->Ask(&v1::RingAttention::Stub::DropContext, request, options, Connection::Repeat::kNever)
      .status();
}

absl::StatusOr<v1::Model> Client::GetModel(const v1::GetModelRequest& request,
                                           const CallOptions& options) const {
  return connection_->Ask(&v1::RingAttention::Stub::GetModel, request, options,
                          Connection::Repeat::kAfterLoss);
}

absl::StatusOr<v1::ServiceStatus> Client::GetStatus(const CallOptions& options) const {
  return connection_->Ask(&v1::RingAttention::Stub::GetStatus, v1::GetStatusRequest(), options,
                          Connection::Repeat::kNever);
}

}  // namespace ringattn::client

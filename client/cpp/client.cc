#include "ringattn/client.h"

#include <grpcpp/client_context.h>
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
#include "client/cpp/results.h"
#include "client/cpp/retry.h"
#include "client/cpp/routes.h"
#include "ringattn/v1/ringattn.grpc.pb.h"

namespace ringattn::client {
namespace {

constexpr size_t kChunkBytes = size_t{2} << 20;
constexpr char kPushback[] = "grpc-retry-pushback-ms";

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

// One attempt's context, with its headers, its deadline and its cancellation.
class Call {
 public:
  Call(const std::string& client, const std::string& token, const CallOptions& options,
       absl::Time deadline)
      : options_(options), on_stop_(options.stop, [this] { context_.TryCancel(); }) {
    context_.AddMetadata("ringattn-client", client);
    if (!token.empty()) context_.AddMetadata("authorization", "Bearer " + token);
    if (deadline != absl::InfiniteFuture()) context_.set_deadline(absl::ToChronoTime(deadline));
  }

  // Takes how gRPC says that the call has ended.
  absl::Status End(const grpc::Status& end) {
    auto code = static_cast<absl::StatusCode>(end.error_code());
    // gRPC has several codes for a call that a stopping server drops.
    const bool dropped = end.error_message() == "CANCELLED" ||
                         end.error_message().starts_with("Stream removed") ||
                         end.error_message().starts_with("Received RST_STREAM");
    if (dropped && !cancelled_ && Wanted().ok()) code = absl::StatusCode::kUnavailable;
    end_ = absl::Status(code, end.error_message());
    if (absl::IsResourceExhausted(end_)) {
      for (const auto& [key, value] : context_.GetServerTrailingMetadata()) {
        if (key == kPushback)
          end_.SetPayload(kPushback, absl::Cord(std::string(value.begin(), value.end())));
      }
    }
    return end_;
  }

  const absl::Status& end() const { return end_; }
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
    cancelled_ = !taken.ok();
    if (cancelled_) context_.TryCancel();
    taken.Update(End(stream.Finish()));
    if (!reported) taken.Update(BadReply("no report"));
    return taken;
  }

 private:
  const CallOptions& options_;
  grpc::ClientContext context_;
  std::stop_callback<std::function<void()>> on_stop_;
  bool cancelled_ = false;
  absl::Status end_;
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
template <typename Header>
absl::Status CheckSizes(const Header& header, const TensorBytes& tensors) {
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

template <typename Request, typename Stream>
void Upload(const TensorBytes& tensors, Stream& stream) {
  Request request;
  for (const auto& [name, bytes] : tensors) {
    request.mutable_chunk()->set_tensor(name);
    for (size_t at = 0; at < bytes.size(); at += kChunkBytes) {
      request.mutable_chunk()->set_data(bytes.data() + at,
                                        std::min(kChunkBytes, bytes.size() - at));
      if (!stream.Write(request)) return;
    }
  }
  stream.WritesDone();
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

// Gathers the results that come through the coordinator.
class Download {
 public:
  explicit Download(AttendResult& result) : result_(result) {}

  absl::Status Take(const v1::AttendResponse& response) {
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

  absl::Status Finish() {
    if (received_["out"] != result_.out.data.size() ||
        received_["lse"] != result_.lse.data.size()) {
      return BadReply("less of a tensor than it described");
    }
    return absl::OkStatus();
  }

 private:
  AttendResult& result_;
  std::map<std::string, size_t> received_;
};

// One attempt at an Attend, or at a call on a context. A write that fails is passed over: the
// call's status then says why.
template <typename Request>
class TensorCall {
 public:
  using Stream = std::unique_ptr<grpc::ClientReaderWriter<Request, v1::AttendResponse>>;
  using Header = std::decay_t<decltype(Request().header())>;

  TensorCall(Call& call, Stream stream, Router& router, const TensorBytes& tensors, v1::Route asked)
      : call_(call),
        router_(router),
        tensors_(tensors),
        asked_(asked),
        stream_(std::move(stream)) {}

  // After an append.
  const v1::Context& context() const { return context_; }

  absl::StatusOr<AttendResult> Run(const Header& header, bool planned) {
    Request request;
    *request.mutable_header() = header;
    if (stream_->Write(request) && !planned) Upload<Request>(tensors_, *stream_);
    RETURN_IF_ERROR(call_.Read<v1::AttendResponse>(
        *stream_, result_.report, [&](const v1::AttendResponse& reply) {
          if (reply.has_plan()) return Follow(header, reply.plan());
          if (reply.has_context()) context_ = reply.context();
          return transfer_ == nullptr ? download_.Take(reply) : absl::OkStatus();
        }));
    if (transfer_ != nullptr) {
      RETURN_IF_ERROR(transfer_->Finish());
      FillPadding(*plan_, result_);
    } else {
      RETURN_IF_ERROR(download_.Finish());
    }
    return std::move(result_);
  }

 private:
  absl::Status Follow(const Header& header, const v1::TransferPlan& plan) {
    if (plan_) return BadReply("a second plan");
    RETURN_IF_ERROR(CheckSizes(header, tensors_));
    const TransferJob job = {plan_.emplace(plan), tensors_, result_,
                             [this] { return call_.Wanted(); }};
    ASSIGN_OR_RETURN(Router::Choice choice, router_.Choose(asked_, job));
    transfer_ = std::move(choice.transfer);
    Request request;
    request.set_route(choice.route);
    if (stream_->Write(request) && transfer_ == nullptr) {
      Upload<Request>(tensors_, *stream_);
    }
    return absl::OkStatus();
  }

  Call& call_;
  Router& router_;
  const TensorBytes& tensors_;
  const v1::Route asked_;
  const Stream stream_;
  v1::Context context_;
  AttendResult result_;
  Download download_{result_};
  std::optional<v1::TransferPlan> plan_;
  std::unique_ptr<Transfer> transfer_;
};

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
  if (header.has_block_mask() && !result.report.has_density()) {
    return absl::UnimplementedError(
        "block_mask is set, but the service is of a release that takes none");
  }
  NoteNonFinite(header.options(), header.input_lengths(), result);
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
  ASSIGN_OR_RETURN(AttendResult result, OnContext(options.route, tensors, run));
  NoteNonFinite(header.options(), {}, result);
  return result;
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

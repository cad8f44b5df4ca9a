// A call that carries tensors, by whichever route.
#pragma once

#include <grpcpp/support/sync_stream.h>

#include <algorithm>
#include <cstring>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <type_traits>
#include <utility>

#include "absl/strings/str_cat.h"
#include "base/status_macros.h"
#include "client/cpp/call.h"
#include "client/cpp/results.h"
#include "client/cpp/routes.h"

namespace ringattn::client {

inline constexpr size_t kChunkBytes = size_t{2} << 20;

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

}  // namespace ringattn::client

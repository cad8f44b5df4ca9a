// One attempt at a gRPC call.
#pragma once

#include <grpcpp/client_context.h>

#include <functional>
#include <stop_token>
#include <string>

#include "absl/strings/cord.h"
#include "absl/time/clock.h"
#include "client/cpp/results.h"
#include "ringattn/client.h"

namespace ringattn::client {

// The trailer, and the status payload, that says when to try a refused call again.
inline constexpr char kPushback[] = "grpc-retry-pushback-ms";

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

}  // namespace ringattn::client

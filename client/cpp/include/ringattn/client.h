// A client of the ringattn service. Requests and reports are the messages of ringattn.v1.
#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <map>
#include <memory>
#include <span>
#include <stop_token>
#include <string>
#include <utility>
#include <vector>

#include "absl/status/statusor.h"
#include "absl/time/time.h"
#include "ringattn/v1/ringattn.pb.h"

namespace ringattn::client {

// An empty field is not used.
struct Credentials {
  std::string token;
  std::string authority;    // PEM text, as are the next two. It turns TLS on.
  std::string certificate;  // The client's own, for mutual TLS.
  std::string key;
};

struct CallOptions {
  absl::Duration timeout = absl::InfiniteDuration();
  // A stop request, from any thread, ends the call with CANCELLED.
  std::stop_token stop;
  // Runs on the calling thread.
  std::function<void(int64_t done, int64_t total)> on_progress;
  // How Attend's tensors must travel. If unset, it takes the fastest route that works.
  v1::Route route = v1::ROUTE_UNSPECIFIED;
};

struct EncodeResult {
  // Row-major, with a row for each sequence or each of its spans, or under POOLING_NONE each token.
  std::vector<float> values;
  int width = 0;
  v1::Report report;
};

// Bytes that its copies share, and keep alive.
class Buffer : public std::span<std::byte> {
 public:
  Buffer() = default;
  Buffer(std::span<std::byte> bytes, std::shared_ptr<void> owner)
      : span(bytes), owner_(std::move(owner)) {}

 private:
  std::shared_ptr<void> owner_;
};

// Zeros, in memory that ranks on this host read in place. They pin it on its first use, so keep it
// for many calls. A call with an input in such memory gets its results in shared memory too.
absl::StatusOr<Buffer> AllocateShared(size_t bytes);

// Row-major and little-endian.
struct Tensor {
  v1::DType dtype = v1::DTYPE_UNSPECIFIED;
  std::vector<int64_t> shape;
  Buffer data;
};

struct AttendResult {
  Tensor out;
  Tensor lse;
  v1::Report report;
};

// The bytes of each tensor that an AttendHeader describes, by name.
using TensorBytes = std::map<std::string, std::span<const std::byte>>;

// Calls block, and may run on several threads at once. Copies share one connection. An error
// carries the service's own code and message.
class Client {
 public:
  // `address` is HOST:PORT. The first call connects, and gets UNAVAILABLE if nothing listens there.
  // With malformed credentials, every call gets INVALID_ARGUMENT.
  explicit Client(const std::string& address, const Credentials& credentials = {});

  // Under POOLING_SCORES or POOLING_LOGITS it reranks or classifies: a row has a value a label.
  absl::StatusOr<EncodeResult> Encode(const v1::EncodeRequest& request,
                                      const CallOptions& options = {}) const;

  // Sends the job again, up to twice, if it gets UNAVAILABLE, as when it loses a rank.
  absl::StatusOr<AttendResult> Attend(const v1::AttendHeader& header, const TensorBytes& tensors,
                                      const CallOptions& options = {}) const;

  absl::StatusOr<v1::Model> GetModel(const v1::GetModelRequest& request = {},
                                     const CallOptions& options = {}) const;

  absl::StatusOr<v1::ServiceStatus> GetStatus(const CallOptions& options = {}) const;

 private:
  struct Connection;
  std::shared_ptr<Connection> connection_;
};

}  // namespace ringattn::client

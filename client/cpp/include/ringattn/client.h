// A client of the ringattn service. Requests and reports are the messages of ringattn.v1.
#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <map>
#include <memory>
#include <optional>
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
  // How long to wait for a lost service. If unset: until the timeout, or a minute without one.
  std::optional<absl::Duration> retry_for;
};

// When a call that a busy service has refused may succeed. Nothing if waiting will not help.
std::optional<absl::Duration> RetryAfter(const absl::Status& status);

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

// For an AttendHeader, from a byte for each block in [heads, query_blocks, key_blocks], of which 0
// hides. `heads` is 1 or the job's.
absl::StatusOr<v1::BlockMask> PackBlockMask(std::span<const uint8_t> kept, int heads,
                                            int64_t query_blocks, int64_t key_blocks,
                                            int block_size = 128);

// The bytes of each tensor that an AttendHeader describes, by name.
using TensorBytes = std::map<std::string, std::span<const std::byte>>;

// Calls block, and may run on several threads at once. Copies share one connection, and one
// share of a busy service. An error carries the service's own code and message.
//
// Once a client has reached the service, a call that gets UNAVAILABLE is sent again whole, as after
// the loss of a rank or of the coordinator. The exceptions are marked.
class Client {
 public:
  // `address` is HOST:PORT. The first call connects, and gets UNAVAILABLE if nothing listens there.
  // With malformed credentials, every call gets INVALID_ARGUMENT.
  explicit Client(const std::string& address, const Credentials& credentials = {});

  // Under POOLING_SCORES or POOLING_LOGITS it reranks or classifies: a row has a value a label.
  absl::StatusOr<EncodeResult> Encode(const v1::EncodeRequest& request,
                                      const CallOptions& options = {}) const;

  absl::StatusOr<AttendResult> Attend(const v1::AttendHeader& header, const TensorBytes& tensors,
                                      const CallOptions& options = {}) const;

  // A context keeps one sequence's K and V on the ranks. Its tensors travel as an Attend's do.
  absl::StatusOr<v1::Context> CreateContext(const v1::CreateContextRequest& request,
                                            const CallOptions& options = {}) const;

  // Takes "k" and "v". It is sent again only if the header has a position.
  absl::StatusOr<v1::Context> AppendContext(const v1::ContextHeader& header,
                                            const TensorBytes& tensors,
                                            const CallOptions& options = {}) const;

  // Takes "q", and perhaps a bias.
  absl::StatusOr<AttendResult> AttendContext(const v1::ContextHeader& header,
                                             const TensorBytes& tensors,
                                             const CallOptions& options = {}) const;

  // It is not sent again.
  absl::Status DropContext(const std::string& id, const CallOptions& options = {}) const;

  absl::StatusOr<v1::Model> GetModel(const v1::GetModelRequest& request = {},
                                     const CallOptions& options = {}) const;

  // It is not sent again.
  absl::StatusOr<v1::ServiceStatus> GetStatus(const CallOptions& options = {}) const;

 private:
  struct Connection;
  std::shared_ptr<Connection> connection_;
};

}  // namespace ringattn::client

// A connection between a client and a rank. docs/routes.md has its protocol.
#pragma once

#include <cstddef>
#include <memory>
#include <span>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "absl/time/time.h"
#include "link/sockets.h"
#include "link/tls.h"

struct ssl_st;

namespace ringattn::link {

// A rank's answer to a RankHello that it accepts. Any other is the cause of its refusal.
inline constexpr char kWelcome[] = "ok";

// For one thread at a time, which under TLS must ignore or block SIGPIPE.
class Connection {
 public:
  Connection(Descriptor socket, CancelCheck cancelled)
      : socket_(std::move(socket)), cancelled_(std::move(cancelled)) {}

  // A call also fails once no byte has moved for `idle_limit`.
  void SetCancelCheck(CancelCheck cancelled, absl::Duration idle_limit = absl::InfiniteDuration());

  absl::Status StartTls(const Tls& tls);

  absl::Status Send(std::span<const std::byte> bytes);
  absl::Status Receive(std::span<std::byte> bytes);

  // A short message after its length. On a Unix socket, descriptors may come with it.
  absl::Status SendMessage(const std::string& message, std::span<const int> descriptors = {});
  absl::StatusOr<std::string> ReceiveMessage();
  std::vector<Descriptor> TakeDescriptors() { return std::move(received_); }

 private:
  // How one try went: the bytes that moved, or else the poll events to wait for.
  struct Try {
    size_t moved = 0;
    short awaited = 0;
  };

  absl::Status Repeat(size_t bytes, const std::function<absl::StatusOr<Try>(size_t at)>& attempt);
  absl::StatusOr<Try> TrySend(std::span<const std::byte> bytes, std::span<const int> descriptors);
  absl::StatusOr<Try> TryReceive(std::span<std::byte> bytes);
  absl::StatusOr<Try> AfterTls(int result);

  Descriptor socket_;
  CancelCheck cancelled_;
  absl::Duration idle_limit_ = absl::InfiniteDuration();
  std::shared_ptr<ssl_st> tls_;
  std::vector<Descriptor> received_;
};

}  // namespace ringattn::link

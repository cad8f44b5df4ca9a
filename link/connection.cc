#include "link/connection.h"

#include <openssl/err.h>
#include <openssl/ssl.h>
#include <poll.h>
#include <sys/socket.h>

#include <algorithm>
#include <cerrno>
#include <cstdint>
#include <cstring>

#include "absl/strings/str_cat.h"
#include "absl/time/clock.h"
#include "base/status_macros.h"

namespace ringattn::link {
namespace {

constexpr uint32_t kMaxMessageBytes = 4096;
constexpr size_t kMaxDescriptors = 32;
constexpr size_t kMaxBytesAtOnce = size_t{1} << 24;
constexpr char kBroke[] = "the stream between client and rank broke";

// The argument of sendmsg and recvmsg.
struct Envelope {
  Envelope(const std::byte* data, size_t bytes, size_t control_bytes)
      : piece{const_cast<std::byte*>(data), bytes} {
    header.msg_iov = &piece;
    header.msg_iovlen = 1;
    header.msg_control = control_bytes > 0 ? control : nullptr;
    header.msg_controllen = control_bytes;
  }

  iovec piece;
  msghdr header = {};
  alignas(cmsghdr) char control[CMSG_SPACE(kMaxDescriptors * sizeof(int))] = {};
};

bool MayRetry() { return errno == EAGAIN || errno == EINTR; }

}  // namespace

void Connection::SetCancelCheck(CancelCheck cancelled, absl::Duration idle_limit) {
  cancelled_ = std::move(cancelled);
  idle_limit_ = idle_limit;
}

absl::Status Connection::Repeat(size_t bytes,
                                const std::function<absl::StatusOr<Try>(size_t)>& attempt) {
  absl::Time last_moved = absl::Now();
  for (size_t at = 0; at < bytes;) {
    RETURN_IF_ERROR(cancelled_());
    ASSIGN_OR_RETURN(const Try tried, attempt(at));
    at += tried.moved;
    if (tried.moved > 0) {
      last_moved = absl::Now();
    } else if (absl::Now() - last_moved > idle_limit_) {
      return absl::UnavailableError(
          absl::StrCat("the client's stream was idle for ", absl::FormatDuration(idle_limit_)));
    } else {
      AwaitBriefly(socket_, tried.awaited);
    }
  }
  return absl::OkStatus();
}

absl::StatusOr<Connection::Try> Connection::AfterTls(int result) {
  if (result > 0) return Try{.moved = static_cast<size_t>(result)};
  const int error = SSL_get_error(tls_.get(), result);
  if (error == SSL_ERROR_WANT_READ) return Try{.awaited = POLLIN};
  if (error == SSL_ERROR_WANT_WRITE) return Try{.awaited = POLLOUT};
  return TlsError(kBroke);
}

absl::Status Connection::StartTls(const Tls& tls) {
  ERR_clear_error();
  tls_.reset(SSL_new(tls.context.get()), SSL_free);
  if (tls_ == nullptr || SSL_set_fd(tls_.get(), socket_.get()) != 1) return TlsError(kBroke);
  return Repeat(1, [&](size_t) {
    return AfterTls(tls.server ? SSL_accept(tls_.get()) : SSL_connect(tls_.get()));
  });
}

absl::StatusOr<Connection::Try> Connection::TrySend(std::span<const std::byte> bytes,
                                                    std::span<const int> descriptors) {
  const size_t count = std::min(bytes.size(), kMaxBytesAtOnce);
  if (tls_ != nullptr) return AfterTls(SSL_write(tls_.get(), bytes.data(), count));
  const size_t attached = descriptors.size_bytes();
  Envelope envelope(bytes.data(), count, attached > 0 ? CMSG_SPACE(attached) : 0);
  if (cmsghdr* rights = CMSG_FIRSTHDR(&envelope.header)) {
    rights->cmsg_len = CMSG_LEN(attached);
    rights->cmsg_level = SOL_SOCKET;
    rights->cmsg_type = SCM_RIGHTS;
    std::memcpy(CMSG_DATA(rights), descriptors.data(), attached);
  }
  const ssize_t sent = sendmsg(socket_.get(), &envelope.header, MSG_NOSIGNAL);
  if (sent < 0 && !MayRetry()) return SystemError(kBroke);
  return Try{static_cast<size_t>(std::max<ssize_t>(sent, 0)), POLLOUT};
}

absl::StatusOr<Connection::Try> Connection::TryReceive(std::span<std::byte> bytes) {
  const size_t count = std::min(bytes.size(), kMaxBytesAtOnce);
  if (tls_ != nullptr) return AfterTls(SSL_read(tls_.get(), bytes.data(), count));
  // The system closes the descriptors that there is no room for.
  Envelope envelope(bytes.data(), count, received_.empty() ? sizeof(Envelope::control) : 0);
  const ssize_t got = recvmsg(socket_.get(), &envelope.header, MSG_CMSG_CLOEXEC);
  if (got < 0 && MayRetry()) return Try{.awaited = POLLIN};
  if (got < 0) return SystemError(kBroke);
  if (got == 0) return absl::UnavailableError(absl::StrCat(kBroke, ": it ended"));
  const cmsghdr* rights = CMSG_FIRSTHDR(&envelope.header);
  if (rights != nullptr && rights->cmsg_level == SOL_SOCKET && rights->cmsg_type == SCM_RIGHTS) {
    for (size_t at = 0; CMSG_LEN(at) < rights->cmsg_len; at += sizeof(int)) {
      int number = -1;
      std::memcpy(&number, CMSG_DATA(rights) + at, sizeof(number));
      received_.emplace_back(number);
    }
  }
  return Try{.moved = static_cast<size_t>(got)};
}

absl::Status Connection::Send(std::span<const std::byte> bytes) {
  return Repeat(bytes.size(), [&](size_t at) { return TrySend(bytes.subspan(at), {}); });
}

absl::Status Connection::Receive(std::span<std::byte> bytes) {
  return Repeat(bytes.size(), [&](size_t at) { return TryReceive(bytes.subspan(at)); });
}

absl::Status Connection::SendMessage(const std::string& message, std::span<const int> descriptors) {
  if (message.size() > kMaxMessageBytes || descriptors.size() > kMaxDescriptors) {
    return absl::InvalidArgumentError("a message between client and rank is too long");
  }
  const uint32_t length = message.size();
  const std::string framed =
      std::string(reinterpret_cast<const char*>(&length), sizeof(length)) + message;
  const auto bytes = std::as_bytes(std::span(framed));
  return Repeat(bytes.size(), [&](size_t at) {
    return TrySend(bytes.subspan(at), descriptors.first(at == 0 ? descriptors.size() : 0));
  });
}

absl::StatusOr<std::string> Connection::ReceiveMessage() {
  uint32_t length = 0;
  RETURN_IF_ERROR(Receive(std::as_writable_bytes(std::span(&length, 1))));
  if (length > kMaxMessageBytes) return absl::UnavailableError("the peer speaks another protocol");
  std::string message(length, 0);
  RETURN_IF_ERROR(Receive(std::as_writable_bytes(std::span(message))));
  return message;
}

}  // namespace ringattn::link

#include "link/sockets.h"

#include <netdb.h>
#include <netinet/in.h>
#include <netinet/tcp.h>
#include <openssl/rand.h>
#include <poll.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <unistd.h>

#include <cerrno>
#include <cstddef>
#include <memory>
#include <system_error>

#include "absl/strings/str_cat.h"
#include "base/status_macros.h"

namespace ringattn::link {
namespace {

constexpr int kFlags = SOCK_NONBLOCK | SOCK_CLOEXEC;
constexpr int kPollMilliseconds = 50;

void SetOption(const Descriptor& socket, int level, int name, int value) {
  setsockopt(socket.get(), level, name, &value, sizeof(value));
}

// A peer whose host has vanished is found within a minute. Accepted sockets inherit this.
Descriptor OpenTcp(int family) {
  Descriptor tcp(socket(family, SOCK_STREAM | kFlags, 0));
  SetOption(tcp, IPPROTO_TCP, TCP_NODELAY, 1);
  SetOption(tcp, SOL_SOCKET, SO_KEEPALIVE, 1);
  SetOption(tcp, IPPROTO_TCP, TCP_KEEPIDLE, 15);
  SetOption(tcp, IPPROTO_TCP, TCP_KEEPINTVL, 5);
  return tcp;
}

// The first socket that `open` makes of one of the host's addresses.
absl::StatusOr<Descriptor> TryAddresses(
    const std::string& host, int port,
    const std::function<absl::StatusOr<Descriptor>(const addrinfo&)>& open) {
  addrinfo hints = {};
  hints.ai_socktype = SOCK_STREAM;
  addrinfo* found = nullptr;
  if (const int code = getaddrinfo(host.c_str(), std::to_string(port).c_str(), &hints, &found)) {
    return absl::UnavailableError(absl::StrCat("cannot find ", host, ": ", gai_strerror(code)));
  }
  const std::unique_ptr<addrinfo, void (*)(addrinfo*)> owner(found, freeaddrinfo);
  for (;; found = found->ai_next) {
    absl::StatusOr<Descriptor> opened = open(*found);
    if (opened.ok() || found->ai_next == nullptr) return opened;
  }
}

// `attach` is bind or connect.
absl::StatusOr<Descriptor> OpenUnix(const std::string& name,
                                    int (*attach)(int, const sockaddr*, socklen_t)) {
  sockaddr_un address = {};
  address.sun_family = AF_UNIX;
  const size_t length = 1 + name.copy(address.sun_path + 1, sizeof(address.sun_path) - 1);
  Descriptor local(socket(AF_UNIX, SOCK_STREAM | kFlags, 0));
  if (attach(local.get(), reinterpret_cast<const sockaddr*>(&address),
             offsetof(sockaddr_un, sun_path) + length) != 0) {
    return SystemError("cannot open the rank's Unix socket on this host");
  }
  return local;
}

}  // namespace

Descriptor::~Descriptor() {
  if (number_ >= 0) close(number_);
}

absl::Status SystemError(const std::string& what) {
  return absl::UnavailableError(absl::StrCat(what, ": ", std::system_category().message(errno)));
}

absl::StatusOr<std::string> RandomKey() {
  std::string key(16, 0);
  if (RAND_bytes(reinterpret_cast<unsigned char*>(key.data()), key.size()) == 1) return key;
  return absl::UnavailableError("this host gives no random bytes");
}

bool AwaitBriefly(const Descriptor& socket, short events) {
  pollfd wanted = {.fd = socket.get(), .events = events, .revents = 0};
  return poll(&wanted, 1, kPollMilliseconds) > 0;
}

absl::StatusOr<Descriptor> DialTcp(const std::string& host, int port,
                                   const CancelCheck& cancelled) {
  const std::string failure = absl::StrCat("cannot connect to port ", port, " of ", host);
  return TryAddresses(host, port, [&](const addrinfo& address) -> absl::StatusOr<Descriptor> {
    Descriptor tcp = OpenTcp(address.ai_family);
    if (connect(tcp.get(), address.ai_addr, address.ai_addrlen) != 0 && errno != EINPROGRESS) {
      return SystemError(failure);
    }
    while (!AwaitBriefly(tcp, POLLOUT)) RETURN_IF_ERROR(cancelled());
    int error = 0;
    socklen_t size = sizeof(error);
    getsockopt(tcp.get(), SOL_SOCKET, SO_ERROR, &error, &size);
    if (error == 0) return tcp;
    errno = error;
    return SystemError(failure);
  });
}

absl::StatusOr<Descriptor> DialUnix(const std::string& name) { return OpenUnix(name, connect); }

absl::StatusOr<Descriptor> ListenTcp(const std::string& host, int& port) {
  const std::string failure = absl::StrCat("cannot listen on port ", port, " of ", host);
  return TryAddresses(host, port, [&](const addrinfo& address) -> absl::StatusOr<Descriptor> {
    Descriptor tcp = OpenTcp(address.ai_family);
    SetOption(tcp, SOL_SOCKET, SO_REUSEADDR, 1);
    sockaddr_in6 bound = {};  // IPv4's port lies in the same place.
    socklen_t size = sizeof(bound);
    if (bind(tcp.get(), address.ai_addr, address.ai_addrlen) != 0 ||
        listen(tcp.get(), SOMAXCONN) != 0 ||
        getsockname(tcp.get(), reinterpret_cast<sockaddr*>(&bound), &size) != 0) {
      return SystemError(failure);
    }
    port = ntohs(bound.sin6_port);
    return tcp;
  });
}

absl::StatusOr<Descriptor> ListenUnix(const std::string& name) {
  ASSIGN_OR_RETURN(Descriptor local, OpenUnix(name, bind));
  if (listen(local.get(), SOMAXCONN) != 0) return SystemError("cannot listen on a Unix socket");
  return local;
}

absl::StatusOr<Descriptor> Accept(const Descriptor& listener) {
  AwaitBriefly(listener, POLLIN);
  Descriptor accepted(accept4(listener.get(), nullptr, nullptr, kFlags));
  if (accepted.get() >= 0) return accepted;
  const int error = errno;
  // Without a free descriptor the listener stays readable, and its caller must not spin.
  if (error != EAGAIN) poll(nullptr, 0, kPollMilliseconds);
  errno = error;
  return SystemError("no connection was accepted");
}

}  // namespace ringattn::link

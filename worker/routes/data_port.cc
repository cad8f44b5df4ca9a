#include "worker/routes/data_port.h"

#include <algorithm>
#include <future>
#include <list>
#include <system_error>
#include <utility>

#include "absl/strings/escaping.h"
#include "absl/strings/str_cat.h"
#include "absl/time/clock.h"
#include "base/invalid.h"
#include "base/status_macros.h"
#include "daemon/log.h"
#include "link/rows.h"

namespace ringattn::worker {
namespace {

constexpr absl::Duration kHandshakeTimeout = absl::Seconds(10);
constexpr char kBadTicket[] = "the ticket is unknown, expired or already used";

// Greets each connection on a thread of its own, so that a silent one delays nobody.
std::jthread AcceptConnections(link::Descriptor listener,
                               std::function<void(link::Descriptor)> handshake) {
  constexpr size_t kMaxHandshakes = 128;
  return std::jthread([listener = std::move(listener),
                       handshake = std::move(handshake)](const std::stop_token& stop) {
    std::list<std::future<void>> handshakes;
    while (!stop.stop_requested()) {
      absl::StatusOr<link::Descriptor> socket = link::Accept(listener);
      handshakes.remove_if([](const std::future<void>& running) {
        return running.wait_for(std::chrono::seconds(0)) == std::future_status::ready;
      });
      if (!socket.ok() || handshakes.size() == kMaxHandshakes) continue;
      try {
        handshakes.push_back(std::async(std::launch::async, handshake, *std::move(socket)));
      } catch (const std::system_error& error) {
        daemon::Log("dropped a client's connection: ", error.what());
      }
    }
  });
}

}  // namespace

Ticket::Ticket(internal::ClientTransfer transfer)
    : transfer_(std::move(transfer)),
      expiry_(absl::Now() + absl::Seconds(transfer_.ticket_seconds())) {}

ClientLink Ticket::TakeLink() {
  const absl::MutexLock lock(&mutex_);
  expiry_ = absl::InfinitePast();
  return std::exchange(client_, {});
}

absl::StatusOr<std::shared_ptr<Ticket>> DataPort::Issue(const internal::ClientTransfer& transfer,
                                                        v1::RankPlan& plan) {
  {
    const absl::MutexLock lock(&opening_);
    const absl::Status port = OpenPort(transfer.host(), transfer.tls());
    for (const absl::Status& status : {port, OpenSocket()}) {
      if (!status.ok()) daemon::Log("warning: a route is closed: ", status.message());
    }
    plan = open_;
    plan.set_port_error(absl::StrCat(port.message()));
  }
  ASSIGN_OR_RETURN(*plan.mutable_ticket(), link::RandomKey());
  auto ticket = std::make_shared<Ticket>(transfer);
  const absl::MutexLock lock(&mutex_);
  std::erase_if(tickets_, [](const auto& entry) { return entry.second.expired(); });
  tickets_[plan.ticket()] = ticket;
  return ticket;
}

// A coordinator that has restarted may want it opened otherwise.
absl::Status DataPort::OpenPort(const std::string& host, bool tls) {
  if (open_.port() != 0 && open_.host() == host && open_.certificate().empty() != tls) {
    return absl::OkStatus();
  }
  port_thread_ = {};
  open_.set_port(0);
  std::optional<link::Tls> identity;
  if (tls) {
    ASSIGN_OR_RETURN(identity, link::Tls::ForRank());
  }
  int port = asked_port_;
  absl::StatusOr<link::Descriptor> listener = link::ListenTcp(host, port);
  if (!listener.ok()) {
    return absl::UnavailableError(
        absl::StrCat(asked_port_ == 0 ? "" : "--data-port: ", listener.status().message()));
  }
  port_thread_ = AcceptConnections(*std::move(listener), [this, identity](link::Descriptor socket) {
    Handshake(std::move(socket), v1::ROUTE_DIRECT, identity).IgnoreError();
  });
  open_.set_host(host);
  open_.set_port(port);
  open_.set_certificate(tls ? identity->certificate : "");
  return absl::OkStatus();
}

absl::Status DataPort::OpenSocket() {
  if (!open_.socket().empty()) return absl::OkStatus();
  ASSIGN_OR_RETURN(const std::string key, link::RandomKey());
  const std::string name = "ringattn-" + absl::BytesToHexString(key);
  ASSIGN_OR_RETURN(link::Descriptor listener, link::ListenUnix(name));
  socket_thread_ = AcceptConnections(std::move(listener), [this](link::Descriptor socket) {
    Handshake(std::move(socket), v1::ROUTE_SHARED_MEMORY, std::nullopt).IgnoreError();
  });
  open_.set_socket(name);
  return absl::OkStatus();
}

std::shared_ptr<Ticket> DataPort::Redeem(const std::string& secret) {
  const absl::MutexLock lock(&mutex_);
  const auto entry = tickets_.extract(secret);
  return entry.empty() ? nullptr : entry.mapped().lock();
}

absl::Status DataPort::Handshake(link::Descriptor socket, v1::Route route,
                                 const std::optional<link::Tls>& tls) {
  link::Connection connection(std::move(socket), [end = absl::Now() + kHandshakeTimeout] {
    return absl::Now() < end ? absl::OkStatus() : absl::UnavailableError("no hello came");
  });
  if (tls) RETURN_IF_ERROR(connection.StartTls(*tls));
  ASSIGN_OR_RETURN(const std::string message, connection.ReceiveMessage());
  v1::RankHello hello;
  if (!hello.ParseFromString(message)) return connection.SendMessage("that is no RankHello");
  const std::shared_ptr<Ticket> ticket = Redeem(hello.ticket());
  if (ticket == nullptr) return connection.SendMessage(kBadTicket);

  // The task may come for the client as soon as the client has its answer.
  ClientLink client;
  const absl::MutexLock lock(&ticket->mutex_);
  if (absl::Now() > ticket->expiry_) return connection.SendMessage(kBadTicket);
  if (route == v1::ROUTE_SHARED_MEMORY) {
    const absl::Status status =
        MapTensors(hello, ticket->transfer_, connection.TakeDescriptors(), client);
    if (!status.ok()) return connection.SendMessage(absl::StrCat(status.message()));
  }
  RETURN_IF_ERROR(connection.SendMessage(link::kWelcome));
  client.route = route;
  if (route == v1::ROUTE_DIRECT) client.stream = std::move(connection);
  ticket->client_ = std::move(client);
  return absl::OkStatus();
}

// The rows come from the coordinator. The client says only where each tensor begins.
absl::Status DataPort::MapTensors(const v1::RankHello& hello,
                                  const internal::ClientTransfer& transfer,
                                  std::vector<link::Descriptor> descriptors, ClientLink& client) {
  if (std::ssize(descriptors) != 2 * hello.tensors_size()) {
    return Invalid(hello.tensors_size(), " tensors came with ", descriptors.size(),
                   " descriptors, but each needs two");
  }
  for (const auto* list : {&transfer.inputs(), &transfer.outputs()}) {
    for (const v1::TensorRows& rows : *list) {
      if (rows.runs().empty()) continue;
      const std::string& name = rows.tensor();
      const auto given = std::find_if(hello.tensors().begin(), hello.tensors().end(),
                                      [&](const auto& tensor) { return tensor.name() == name; });
      if (given == hello.tensors().end()) return Invalid(name, " is in no region");
      SharedTensor& tensor = client.tensors[name];
      if (tensor.region == nullptr) {
        const auto pair = descriptors.begin() + 2 * (given - hello.tensors().begin());
        auto region = regions_.Register(given->region(), pair[0], std::move(pair[1]));
        if (!region.ok()) return Invalid(name, ": ", region.status().message());
        tensor.region = *std::move(region);
      }
      const int64_t bytes = std::ssize(tensor.region->bytes());
      const int64_t offset = given->offset();
      if (offset < 0 || offset > bytes || !link::FitsIn(rows, bytes - offset)) {
        return Invalid(name, " at offset ", offset, " does not fit its region, of ", bytes,
                       " bytes");
      }
      tensor.data = tensor.region->bytes().data() + offset;
    }
  }
  return absl::OkStatus();
}

}  // namespace ringattn::worker

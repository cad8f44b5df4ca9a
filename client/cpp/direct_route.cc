#include <atomic>
#include <csignal>
#include <future>
#include <thread>

#include "base/status_macros.h"
#include "client/cpp/results.h"
#include "client/cpp/routes.h"
#include "link/rows.h"

namespace ringattn::client {
namespace {

constexpr absl::Duration kDialTimeout = absl::Seconds(2);
constexpr int64_t kBlockBytes = int64_t{1} << 20;

// OpenSSL's writes would otherwise end the process when a rank dies.
void BlockSigpipe() {
  sigset_t signals;
  sigemptyset(&signals);
  sigaddset(&signals, SIGPIPE);
  pthread_sigmask(SIG_BLOCK, &signals, nullptr);
}

absl::StatusOr<link::Connection> Connect(const v1::RankPlan& rank, const std::string& host,
                                         const link::CancelCheck& cancelled) {
  if (rank.port() == 0) {
    return absl::UnavailableError("a rank has no data port. " + rank.port_error());
  }
  ASSIGN_OR_RETURN(link::Descriptor socket,
                   link::DialTcp(rank.host().empty() ? host : rank.host(), rank.port(),
                                 Within(kDialTimeout, cancelled)));
  link::Connection connection(std::move(socket), Within(kHandshakeTimeout, cancelled));
  if (!rank.certificate().empty()) {
    ASSIGN_OR_RETURN(const link::Tls tls, link::Tls::ForClient(rank.certificate()));
    RETURN_IF_ERROR(connection.StartTls(tls));
  }
  v1::RankHello hello;
  hello.set_ticket(rank.ticket());
  RETURN_IF_ERROR(Handshake(connection, hello));
  connection.SetCancelCheck(cancelled);
  return connection;
}

absl::Status Exchange(const TransferJob& job, const v1::RankPlan& rank, link::Connection& stream) {
  std::vector<std::byte> packed;
  for (const v1::TensorRows& rows : rank.inputs()) {
    const std::span<const std::byte> tensor = job.inputs.at(rows.tensor());
    RETURN_IF_ERROR(link::ForEachBlock(rows, kBlockBytes, [&](const link::Block& block) {
      if (block.pieces == 1) return stream.Send(tensor.subspan(block.offset, block.bytes()));
      packed.clear();
      for (int64_t index = 0; index < block.pieces; ++index) {
        const auto piece = tensor.subspan(block.offset + index * block.stride, block.piece_bytes);
        packed.insert(packed.end(), piece.begin(), piece.end());
      }
      return stream.Send(packed);
    }));
  }
  for (const v1::TensorRows& rows : rank.outputs()) {
    const std::span<std::byte> tensor = FindResult(job.result, rows.tensor())->data;
    RETURN_IF_ERROR(link::ForEachBlock(rows, kBlockBytes, [&](const link::Block& block) {
      return stream.Receive(tensor.subspan(block.offset, block.bytes()));
    }));
  }
  return absl::OkStatus();
}

// A thread for each rank. One that fails closes its stream, and so the service ends the call.
class DirectTransfer final : public Transfer {
 public:
  explicit DirectTransfer(TransferJob job) : job_(std::move(job)) {}
  ~DirectTransfer() override { abandoned_ = true; }

  absl::Status Open(const std::string& host) {
    RETURN_IF_ERROR(AllocateResults(job_.plan.results(), job_.result));
    std::vector<std::future<absl::Status>> connections;
    for (const v1::RankPlan& rank : job_.plan.ranks()) {
      std::promise<absl::Status> connected;
      connections.push_back(connected.get_future());
      streams_.push_back(std::async(std::launch::async, &DirectTransfer::Serve, this,
                                    std::cref(rank), host, std::move(connected)));
    }
    for (auto& connection : connections) RETURN_IF_ERROR(connection.get());
    return absl::OkStatus();
  }

  absl::Status Finish() override {
    for (auto& stream : streams_) RETURN_IF_ERROR(stream.get());
    return absl::OkStatus();
  }

 private:
  absl::Status Serve(const v1::RankPlan& rank, const std::string& host,
                     std::promise<absl::Status> connected) {
    BlockSigpipe();
    absl::StatusOr<link::Connection> stream = Connect(rank, host, [this] {
      return abandoned_ ? absl::CancelledError("the transfer was abandoned") : job_.cancelled();
    });
    connected.set_value(stream.status());
    return stream.ok() ? Exchange(job_, rank, *stream) : stream.status();
  }

  const TransferJob job_;
  std::atomic<bool> abandoned_ = false;
  std::vector<std::future<absl::Status>> streams_;  // Destroying one waits for its thread.
};

}  // namespace

absl::StatusOr<std::unique_ptr<Transfer>> OpenDirect(const TransferJob& job,
                                                     const std::string& host) {
  auto transfer = std::make_unique<DirectTransfer>(job);
  RETURN_IF_ERROR(transfer->Open(host));
  return transfer;
}

}  // namespace ringattn::client

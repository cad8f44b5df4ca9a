#include "worker/bench/bench_links.h"

#include <algorithm>
#include <random>

#include "base/status_macros.h"
#include "ringattn/exchange.h"
#include "ringattn/transports/links.h"
#include "worker/bench/timing.h"

namespace ringattn::worker {
namespace {

using internal::Exchange;
using internal::Group;
using Message = std::vector<uint64_t>;

constexpr int kMessages = 6;

Message MakeMessage(int64_t bytes, uint64_t seed) {
  Message words(bytes / sizeof(uint64_t));
  std::ranges::generate(words, std::mt19937_64(seed));
  return words;
}

absl::Status Move(Exchange& exchange) {
  RETURN_IF_ERROR(exchange.Start());
  return exchange.Finish();
}

absl::Status SendTo(int rank, const Message& message, kernels::Device& device, const Group& group,
                    Exchange& exchange) {
  ASSIGN_OR_RETURN(const kernels::Buffer data, device.AllocateFrom(std::span(message)));
  for (int sent = 0; sent < 1 + kMessages; ++sent) {
    exchange.AddSend(rank, data.data(), data.size(), 0);
    RETURN_IF_ERROR(Move(exchange));
  }
  return Drain(device, group);
}

// The first message is not timed, as it waits for the sender.
absl::StatusOr<IncomingLink> ReceiveFrom(int rank, const Message& expected, kernels::Device& device,
                                         const Group& group, Exchange& exchange) {
  const int64_t bytes = std::ssize(expected) * sizeof(uint64_t);
  const auto receive = [&] {
    exchange.AddReceive(rank, 0, bytes);
    return Move(exchange);
  };
  RETURN_IF_ERROR(TimeBatch(device, group, 1, receive).status());
  Message first(expected.size());
  RETURN_IF_ERROR(device.Download(first.data(), exchange.inbox(0), bytes));
  ASSIGN_OR_RETURN(const std::vector<double> ms, TimeBatch(device, group, kMessages, receive));
  return IncomingLink{.from = rank,
                      .transport = KindTo(*group.transport, group.members[rank]),
                      .bytes_per_second = bytes * 1e3 / std::max(std::ranges::min(ms), 1e-4),
                      .intact = first == expected};
}

}  // namespace

absl::StatusOr<std::vector<IncomingLink>> BenchLinks(kernels::Device& device, const Group& group,
                                                     int64_t bytes, uint64_t seed) {
  std::vector<IncomingLink> links;
  if (group.size() == 1) return links;
  ASSIGN_OR_RETURN(Exchange exchange, Exchange::Create(device, group, bytes, 1));
  // All ranks take the links in one order, so none waits for a rank that waits for it.
  for (int from = 0; from < group.size(); ++from) {
    for (int to = 0; to < group.size(); ++to, ++seed) {
      if (from == to) continue;
      if (from == group.rank) {
        RETURN_IF_ERROR(SendTo(to, MakeMessage(bytes, seed), device, group, exchange));
      } else if (to == group.rank) {
        ASSIGN_OR_RETURN(links.emplace_back(),
                         ReceiveFrom(from, MakeMessage(bytes, seed), device, group, exchange));
      }
    }
  }
  return links;
}

}  // namespace ringattn::worker

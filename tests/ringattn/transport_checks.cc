#include "tests/ringattn/transport_checks.h"

#include <algorithm>
#include <latch>
#include <thread>

#include "absl/strings/str_cat.h"
#include "base/status_macros.h"

namespace ringattn::test {

absl::Status CheckAllPairs(kernels::Device& device, internal::Transport& transport) {
  constexpr int kRounds = 20;
  constexpr int64_t kBytes = 100'003;
  const int messages = 2 * transport.size();
  const int64_t round_bytes = messages * kBytes;
  const auto value = [&](int round, int from, int to, int half) {
    return static_cast<uint8_t>(round * 37 + from * 11 + to * 3 + half);
  };
  ASSIGN_OR_RETURN(const kernels::Buffer inbox, transport.ReserveInbox(round_bytes));
  ASSIGN_OR_RETURN(const kernels::Buffer outbox, device.Allocate(round_bytes));
  ASSIGN_OR_RETURN(const kernels::Buffer history, device.Allocate(kRounds * round_bytes));
  for (int round = 0; round < kRounds; ++round) {
    std::vector<internal::Send> sends;
    std::vector<internal::Receive> receives;
    for (int i = 0; i < messages; ++i) {
      std::byte* message = outbox.data() + i * kBytes;
      RETURN_IF_ERROR(device.Fill(message, value(round, transport.rank(), i / 2, i % 2), kBytes));
      sends.push_back({i / 2, message, kBytes, (2 * transport.rank() + i % 2) * kBytes});
      receives.push_back({i / 2, inbox.data() + i * kBytes, kBytes});
    }
    RETURN_IF_ERROR(transport.Start(sends, receives));
    RETURN_IF_ERROR(transport.Finish());
    RETURN_IF_ERROR(device.Copy(history.data() + round * round_bytes, inbox.data(), round_bytes));
  }
  RETURN_IF_ERROR(transport.Drain());

  std::vector<uint8_t> got(kRounds * round_bytes);
  RETURN_IF_ERROR(device.Download(got.data(), history.data(), std::ssize(got)));
  for (int round = 0; round < kRounds; ++round) {
    for (int i = 0; i < messages; ++i) {
      const uint8_t* message = &got[round * round_bytes + i * kBytes];
      if (std::count(message, message + kBytes, value(round, i / 2, transport.rank(), i % 2)) !=
          kBytes) {
        return absl::DataLossError(absl::StrCat("round ", round, ", from rank ", i / 2));
      }
    }
  }
  return absl::OkStatus();
}

absl::Status CheckAbort(internal::Transport& transport, int peer) {
  ASSIGN_OR_RETURN(const kernels::Buffer inbox, transport.ReserveInbox(1024));
  const internal::Receive receive = {peer, inbox.data(), 1024};
  RETURN_IF_ERROR(transport.Start({}, {&receive, 1}));
  std::latch waiting(1);
  const std::jthread aborter([&] {
    waiting.wait();
    transport.Abort();
  });
  waiting.count_down();
  transport.Finish().IgnoreError();
  for (const absl::Status& status : {transport.Drain(), transport.Start({}, {&receive, 1})}) {
    if (!absl::IsAborted(status)) {
      return absl::InternalError(absl::StrCat("expected ABORTED, but got ", status.ToString()));
    }
  }
  return absl::OkStatus();
}

}  // namespace ringattn::test

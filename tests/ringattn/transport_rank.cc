// Usage, on two or more MPI ranks: transport_rank gloo|nccl|peer-copy|two-nodes|lost-copies|no-p2p
// Takes a transport through its life between real processes: messages, attention, an abort, and a
// second epoch. `two-nodes` is peer-copy with rank 0 cut off from the others' shared memory.
// In `lost-copies`, whatever is copied to rank 0 vanishes without an error. In `no-p2p`, rank 0
// has NCCL_P2P_DISABLE set.
#include <iostream>

#include "absl/strings/str_replace.h"
#include "base/status_macros.h"
#include "ringattn/mpi.h"
#include "ringattn/transports/links.h"
#include "tests/ringattn/transport_checks.h"
#include "worker/bench/bench.h"

#ifdef RINGATTN_CUDA
#include <cuda_runtime_api.h>
#endif

namespace ringattn::test {
namespace {

constexpr int64_t kInboxBytes = 64 << 20;

Rendezvous AsIfOnTwoNodes(int rank) {
  return [rank](std::string own) -> absl::StatusOr<std::vector<std::string>> {
    ASSIGN_OR_RETURN(std::vector<std::string> all, MpiRendezvous(MPI_COMM_WORLD)(std::move(own)));
    for (int peer = 0; peer < std::ssize(all); ++peer) {
      if ((peer == 0) != (rank == 0)) absl::StrReplaceAll({{"/ringattn-", "/absent-"}}, &all[peer]);
    }
    return all;
  };
}

// An inbox's address begins with its IPC handle. Rank 0 gives out that of some other memory.
Rendezvous WithLostCopies([[maybe_unused]] int rank) {
  return [=](std::string own) {
#ifdef RINGATTN_CUDA
    void* decoy = nullptr;
    if (rank == 0 && own.find("/ringattn-") != std::string::npos &&
        cudaMalloc(&decoy, kInboxBytes) == cudaSuccess) {
      cudaIpcGetMemHandle(reinterpret_cast<cudaIpcMemHandle_t*>(own.data()), decoy);
    }
#endif
    return MpiRendezvous(MPI_COMM_WORLD)(std::move(own));
  };
}

absl::Status CheckOnlyRankZeroUsesNccl(const internal::Transport& transport,
                                       bool copies_were_lost) {
  for (int peer = 0; peer < transport.size(); ++peer) {
    const bool uses_nccl = KindTo(transport, peer) == TransportKind::kNccl;
    if (uses_nccl != ((peer == 0) != (transport.rank() == 0))) {
      return absl::InternalError(absl::StrCat("the wrong transport goes to rank ", peer));
    }
  }
  if (internal::PeerCopiesWereLost() == copies_were_lost) return absl::OkStatus();
  return absl::InternalError("the host's record of lost copies is wrong");
}

// Rank 1 waits for two messages that never come. Only NCCL can tell it that rank 0 has gone.
absl::Status CheckNcclsFailureEndsAllWaits(internal::Transport& transport) {
  ASSIGN_OR_RETURN(const kernels::Buffer inbox, transport.ReserveInbox(2048));
  const internal::Receive receives[] = {{0, inbox.data(), 1024}, {2, inbox.data() + 1024, 1024}};
  if (transport.rank() == 1) RETURN_IF_ERROR(transport.Start({}, receives));
  MPI_Barrier(MPI_COMM_WORLD);
  if (transport.rank() == 0) transport.Abort();
  const bool missed = transport.rank() == 1 && transport.Drain().ok();
  MPI_Barrier(MPI_COMM_WORLD);
  transport.Abort();
  return missed ? absl::InternalError("a failed exchange was taken for done") : absl::OkStatus();
}

// The benchmark queues many passes without waiting, and then checks the last against float64.
absl::Status CheckAttention(kernels::Device& device, internal::Transport& transport) {
  internal::Group group = {.transport = &transport, .rank = transport.rank()};
  while (group.size() < transport.size()) group.members.push_back(group.size());
  ASSIGN_OR_RETURN(
      const auto spec,
      internal::ValidSpec::From({.heads = 2, .head_size = 64, .lengths = {1001}, .causal = true}));
  for (const Strategy strategy : {Strategy::kRing, Strategy::kHybrid}) {
    const internal::Layout layout = ChooseLayout(spec, group.size(), strategy);
    RETURN_IF_ERROR(worker::BenchAttend(device, group, spec, layout, {}, 0.01, true).status());
  }
  // Chunks of heads, which are on their way while others compute.
  ASSIGN_OR_RETURN(const auto wide,
                   internal::ValidSpec::From({.heads = 13, .head_size = 64, .lengths = {301}}));
  internal::Layout chunked = ChooseLayout(wide, group.size(), Strategy::kUlysses);
  chunked.head_chunks = 4;
  return worker::BenchAttend(device, group, wide, chunked, {}, 0.01, true).status();
}

absl::Status RunRank(const std::string& mode) {
  internal::TransportOptions options = {.kind = TransportKind::kPeerCopy,
                                        .inbox_bytes = kInboxBytes};
  if (mode == "gloo") options.kind = TransportKind::kGloo;
  if (mode == "nccl") options.kind = TransportKind::kNccl;
  MPI_Comm_rank(MPI_COMM_WORLD, &options.rank);
  MPI_Comm_size(MPI_COMM_WORLD, &options.size);
  options.rendezvous = MpiRendezvous(MPI_COMM_WORLD);
  if (mode == "two-nodes") options.rendezvous = AsIfOnTwoNodes(options.rank);
  if (mode == "lost-copies") options.rendezvous = WithLostCopies(options.rank);
  if (mode == "no-p2p" && options.rank == 0) setenv("NCCL_P2P_DISABLE", "1", /*overwrite=*/1);
  ASSIGN_OR_RETURN(
      const auto device,
      kernels::OpenDevice({.kind = mode == "gloo" ? DeviceKind::kCpu : DeviceKind::kCuda,
                           .ordinal = options.rank % std::max(kernels::CountGpus(), 1),
                           .sharers = options.size}));
  {
    ASSIGN_OR_RETURN(const auto transport, Connect(*device, options));
    RETURN_IF_ERROR(CheckAllPairs(*device, *transport));
    RETURN_IF_ERROR(CheckAttention(*device, *transport));
    MPI_Barrier(MPI_COMM_WORLD);
    if (options.rank == 0) RETURN_IF_ERROR(CheckAbort(*transport, 1));
    MPI_Barrier(MPI_COMM_WORLD);
    transport->Abort();
  }
  ASSIGN_OR_RETURN(const auto transport, Connect(*device, options));
  RETURN_IF_ERROR(CheckAllPairs(*device, *transport));
  if (mode == Name(options.kind)) return absl::OkStatus();
  RETURN_IF_ERROR(CheckOnlyRankZeroUsesNccl(*transport, mode == "lost-copies"));
  MPI_Barrier(MPI_COMM_WORLD);
  return mode == "two-nodes" ? CheckNcclsFailureEndsAllWaits(*transport) : absl::OkStatus();
}

}  // namespace
}  // namespace ringattn::test

int main(int argc, char** argv) {
  MPI_Init(&argc, &argv);
  if (const absl::Status status = ringattn::test::RunRank(argc > 1 ? argv[1] : "gloo");
      !status.ok()) {
    std::cerr << status << '\n';
    MPI_Abort(MPI_COMM_WORLD, 1);
  }
  MPI_Finalize();
}

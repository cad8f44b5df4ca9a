#include "worker/topology.h"

#include <glob.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <cstdlib>

#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "base/status_macros.h"
#include "kernels/dispatch.h"
#include "ringattn/transports/links.h"

#ifdef RINGATTN_CUDA
#include "kernels/cuda/device.h"
#include "kernels/cuda/runtime.h"
#endif

namespace ringattn::worker {
namespace {

bool IsSetTo(const char* name, const char* value) {
  const char* set = std::getenv(name);
  return set != nullptr && absl::EqualsIgnoreCase(set, value);
}

bool HasRdmaDevice() {
  glob_t found = {};
  const bool any = glob("/dev/infiniband/uverbs*", 0, nullptr, &found) == 0;
  globfree(&found);
  return any;
}

// The kernel applies the limit, or the capability that lifts it, and fills no inaccessible page.
bool CanLockMemory() {
  constexpr size_t kBytes = size_t{1} << 30;
  void* range = mmap(nullptr, kBytes, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_LOCKED, -1, 0);
  return range != MAP_FAILED && munmap(range, kBytes) == 0;
}

// The driver needs this system call for cuMem, and containers forbid it unless they have SYS_NICE.
bool LacksCuMemHost() {
  return IsSetTo("NCCL_CUMEM_ENABLE", "0") || IsSetTo("NCCL_CUMEM_HOST_ENABLE", "0") ||
         (syscall(SYS_get_mempolicy, nullptr, nullptr, 0, nullptr, 0) != 0 && errno == EPERM);
}

std::string WhyNoRdma(const Fabric& fabric) {
  if (fabric.rdma_disabled) return "NCCL_IB_DISABLE or NCCL_NET says so. Unset it.";
  if (fabric.has_rdma_device) return "";
  return "the worker sees no device in /dev/infiniband. Give it the host's InfiniBand or EFA "
         "devices, or run one service on each host.";
}

}  // namespace

Fabric DescribeFabric() {
  return {.peer_copies_disabled = internal::PeerCopiesDisabled(),
          .rdma_disabled = IsSetTo("NCCL_IB_DISABLE", "1") || IsSetTo("NCCL_NET", "Socket"),
          .has_rdma_device = HasRdmaDevice(),
          .can_lock_memory = CanLockMemory(),
          .peer_copies_lost = internal::PeerCopiesWereLost(),
          .lacks_cumem_host = LacksCuMemHost(),
          .pxn_disabled = IsSetTo("NCCL_PXN_DISABLE", "1")};
}

std::vector<std::pair<std::string, std::string>> NcclDefaults(const Fabric& fabric) {
  // Rings never use NVLink's multicast, and NCCL fails to connect if it cannot set that up.
  std::vector<std::pair<std::string, std::string>> defaults = {{"NCCL_NVLS_ENABLE", "0"}};
  // With PXN, a rank sends through the proxy thread of a neighbour on its host. Without cuMem host
  // memory, ncclCommAbort waits for all who use that thread to leave, and a frozen rank never does.
  if (fabric.lacks_cumem_host) defaults.emplace_back("NCCL_PXN_DISABLE", "1");
  return defaults;
}

std::string GpuUuid(const kernels::DeviceInfo& device) {
  const std::string& hex = device.uuid;
  if (hex.empty()) return hex;
  return absl::StrCat("GPU-", hex.substr(0, 8), "-", hex.substr(8, 4), "-", hex.substr(12, 4), "-",
                      hex.substr(16, 4), "-", hex.substr(20));
}

std::vector<std::string> DeviceWarnings(const kernels::DeviceInfo& device, int sharers) {
  std::vector<std::string> warnings;
  if (device.kind == DeviceKind::kCpu) return warnings;
  // `ringattn doctor` knows by "more ranks than GPUs" that the sharing is no accident.
  if (sharers > 1) {
    warnings.emplace_back(
        "the host has more ranks than GPUs. That tests a ring, but one rank on each GPU is "
        "faster.");
  }
  const KernelKind best = kernels::KernelsFor(device).front();
  const std::string untuned = absl::StrCat("attention runs on the ", std::string(Name(best)),
                                           " kernel, which is not tuned for the ", device.name);
  if (best == KernelKind::kUnfused) {
    warnings.push_back(untuned + ". The fastest kernel needs an H100 or an H200.");
  } else if (best == KernelKind::kPortable && device.compute_capability > 90) {
    warnings.push_back(untuned +
                       ". Install cuDNN 9.19 or later, or add its folder to LD_LIBRARY_PATH.");
  }
  return warnings;
}

std::optional<std::string> CudnnWarning(kernels::Device& device) {
  if (kernels::KernelsFor(device.info()).front() != KernelKind::kCudnn) return std::nullopt;
  // The sizes with which rates are measured, so that cuDNN compiles no second kernel.
  const kernels::AttentionProblem plain = {
      .dtype = DType::kF16, .heads = 1, .head_size = 128, .v_head_size = 128};
  const kernels::BlockSchedule schedule = {.queries = {{.length = 4096}},
                                           .steps = {{{.keys = {{.length = 4096}}}}}};
  const auto kernel = kernels::ChooseKernel(device, plain, schedule, KernelKind::kCudnn);
  if (kernel.ok() && *kernel == KernelKind::kCudnn) return std::nullopt;
  return "attention runs on the portable kernel, because cuDNN fails. It needs NVRTC, and a "
         "version "
         "that knows this GPU. CUDNN_LOGLEVEL_DBG=2 and CUDNN_LOGDEST_DBG=stderr log the cause.";
}

std::vector<std::string> LinkWarnings(TransportKind asked, const Fabric& fabric,
                                      std::span<const PeerLink> peers) {
  const auto uses_nccl = [&](bool same_host) {
    return std::ranges::any_of(peers, [&](const PeerLink& peer) {
      return peer.same_host == same_host && peer.transport == TransportKind::kNccl;
    });
  };
  std::vector<std::string> warnings;
  if (uses_nccl(/*same_host=*/true) && fabric.peer_copies_lost) {
    warnings.emplace_back(
        "copies between some GPUs of the host were lost in a trial, so NCCL takes their place and "
        "goes through the host's memory. Turn off the IOMMU and PCIe ACS, or set "
        "NCCL_P2P_DISABLE=1 to keep it so.");
  } else if (uses_nccl(/*same_host=*/true) && fabric.peer_copies_disabled) {
    warnings.emplace_back(
        "data for GPUs of the same host crosses its memory, because NCCL_P2P_DISABLE or "
        "NCCL_P2P_LEVEL forbids peer copies. Unset it, unless this host loses such copies.");
  } else if (uses_nccl(/*same_host=*/true) && asked != TransportKind::kNccl) {
    warnings.emplace_back(
        "NCCL takes the place of peer copies to some GPUs of the same host. Peer copies need peer "
        "access (see nvidia-smi topo -p2p w), and workers that share /dev/shm and see each "
        "other's GPUs.");
  }
  if (!uses_nccl(/*same_host=*/false)) return warnings;
  if (const std::string why = WhyNoRdma(fabric); !why.empty()) {
    warnings.push_back("NCCL reaches other hosts by sockets and not by RDMA, because " + why);
    return warnings;
  }
  if (fabric.lacks_cumem_host && fabric.pxn_disabled) {
    warnings.emplace_back(
        "NCCL does not send through its neighbours' network cards (PXN), because without cuMem "
        "host memory a frozen neighbour would hold up an abort. Give the container SYS_NICE, and "
        "do not set NCCL_CUMEM_ENABLE or NCCL_CUMEM_HOST_ENABLE to 0.");
  }
  if (!fabric.can_lock_memory) {
    warnings.emplace_back(
        "the worker may lock less than 1 GiB of memory, so RDMA may fail. Use ulimit -l unlimited, "
        "or give its container IPC_LOCK.");
  }
  return warnings;
}

int64_t Shortfall(int64_t unspent, int64_t free) {
  constexpr int64_t kLoadedLater = int64_t{512} << 20;  // Kernels' code, and cuBLAS's own buffers.
  return std::clamp<int64_t>(unspent - (free - kLoadedLater), 0, unspent);
}

absl::StatusOr<int64_t> MeasureShortfall([[maybe_unused]] kernels::Device& device) {
#ifdef RINGATTN_CUDA
  if (device.info().kind == DeviceKind::kCuda) {
    RETURN_IF_ERROR(kernels::cuda::ReleaseSpareMemory(device));
    size_t free = 0;
    size_t total = 0;
    RETURN_IF_CUDA_ERROR(cudaMemGetInfo(&free, &total));
    return Shortfall(device.memory_budget() - device.allocated_bytes(), static_cast<int64_t>(free));
  }
#endif
  return 0;
}

}  // namespace ringattn::worker

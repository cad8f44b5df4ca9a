#include "ringattn/binding/c_api.h"

#include <climits>
#include <cstring>

#include "absl/cleanup/cleanup.h"
#include "base/status_macros.h"
#include "ringattn/binding/tensors.h"
#include "ringattn/plan/problem.h"
#include "ringattn/rank.h"

#ifdef RINGATTN_CUDA
#include "kernels/cuda/device.h"
#include "kernels/cuda/runtime.h"
#include "ringattn/binding/watchdog.h"
#endif

struct RingattnRank {
#ifdef RINGATTN_CUDA
  std::unique_ptr<ringattn::binding::Watchdog> watchdog;  // For a GPU that has peers.
#endif
  std::unique_ptr<ringattn::internal::Rank> rank;

  bool on_gpu() const { return rank->device().info().kind == ringattn::DeviceKind::kCuda; }
};

struct RingattnPlan {
  RingattnRank& owner;
  ringattn::AttentionSpec spec;
  ringattn::kernels::LentMemory workspace;
  ringattn::internal::PreparedJob job;
};

namespace ringattn::binding {
namespace {

constexpr int64_t kWorkspaceAlignment = 256;  // As a LentMemory needs.

thread_local std::string last_error;

// No exception may cross into the caller.
template <typename Body>
int Report(Body body) {
  absl::Status status;
  try {
    status = body();
  } catch (const std::bad_alloc&) {
    status = absl::ResourceExhaustedError("the host is out of memory");
  } catch (const std::exception& error) {
    status = absl::InternalError(error.what());
  }
  if (!status.ok()) last_error.assign(status.message().begin(), status.message().end());
  return status.raw_code();
}

Rendezvous ToRendezvous(RingattnRendezvous meet, int ranks) {
  if (meet == nullptr) return nullptr;
  return [meet, ranks](const std::string& own) -> absl::StatusOr<std::vector<std::string>> {
    std::vector<const char*> data(ranks);
    std::vector<int64_t> sizes(ranks);
    if (meet(own.data(), std::ssize(own), data.data(), sizes.data()) != 0) {
      return absl::UnavailableError("the ranks could not meet");
    }
    std::vector<std::string> all(ranks);
    for (int rank = 0; rank < ranks; ++rank) all[rank].assign(data[rank], sizes[rank]);
    return all;
  };
}

// Alone, a rank needs no transport, and so never starts NCCL.
absl::Status Connect(const RingattnConnection& given, RingattnRank& own) {
  const std::chrono::milliseconds timeout(given.timeout_ms);
  internal::TransportOptions ranks = {.rank = static_cast<int>(given.rank),
                                      .size = static_cast<int>(given.size),
                                      .connect_timeout = timeout,
                                      .message_timeout = timeout};
  ranks.rendezvous = ToRendezvous(given.rendezvous, ranks.size);
  const RingOptions options = {.device = given.gpu < 0 ? DeviceKind::kCpu : DeviceKind::kCuda,
                               .address = given.address};
#ifdef RINGATTN_CUDA
  if (given.gpu >= 0) RETURN_IF_CUDA_ERROR(cudaSetDevice(static_cast<int>(given.gpu)));
  if (given.gpu >= 0 && given.size > 1) {
    ASSIGN_OR_RETURN(own.watchdog, Watchdog::Create());
    ranks.before_abort = [watchdog = own.watchdog.get()] { watchdog->Fail(); };
  }
#endif
  const auto threads = static_cast<int>(given.threads);
  ASSIGN_OR_RETURN(own.rank, given.size == 1 ? internal::Rank::Alone(options, threads)
                                             : internal::Rank::Connect(ranks, options, threads));
#ifdef RINGATTN_CUDA
  if (own.watchdog) own.watchdog->Watch(own.rank->transport(), timeout);
#endif
  return absl::OkStatus();
}

// While it lasts, this thread may allocate and wait although a stream is being captured.
class OutsideCapture {
 public:
  explicit OutsideCapture(bool on_gpu) : on_gpu_(on_gpu) { Swap(); }
  OutsideCapture(const OutsideCapture&) = delete;
  OutsideCapture& operator=(const OutsideCapture&) = delete;
  ~OutsideCapture() { Swap(); }

 private:
#ifdef RINGATTN_CUDA
  void Swap() {
    if (on_gpu_) cudaThreadExchangeStreamCaptureMode(&mode_);
  }
  cudaStreamCaptureMode mode_ = cudaStreamCaptureModeRelaxed;
#else
  void Swap() {}
#endif
  [[maybe_unused]] const bool on_gpu_;
};

// Counts beyond an int's become its largest, which validation refuses.
AttentionSpec ToSpec(const RingattnJob& job) {
  const auto count = [](int64_t value) {
    return static_cast<int>(std::min<int64_t>(value, INT_MAX));
  };
  AttentionSpec spec = {
      .dtype = static_cast<DType>(job.dtype),
      .heads = count(job.heads),
      .kv_heads = count(job.kv_heads),
      .head_size = count(job.head_size),
      .v_head_size = count(job.v_head_size),
      .lengths = std::vector(job.queries.lengths, job.queries.lengths + job.sequences),
      .kv_lengths = std::vector(job.keys.lengths, job.keys.lengths + job.sequences),
      .q_scaling = static_cast<float>(job.q_scaling),
      .softcap = static_cast<float>(job.softcap),
      .causal = job.causal != 0};
  if (job.window_left >= 0) spec.window = {job.window_left, job.window_right};
  if (job.sage != 0) spec.sage.emplace();
  if (const RingattnBlockMask& mask = job.block_mask; mask.block_size != 0) {
    spec.block_mask = {count(mask.block_size), count(mask.heads), mask.query_blocks,
                       mask.key_blocks};
    if (mask.kept != nullptr) {
      spec.block_mask->kept = std::make_shared<const std::vector<uint8_t>>(
          mask.kept, mask.kept + mask.heads * mask.query_blocks * mask.key_blocks);
    }
  }
  return spec;
}

std::vector<std::vector<TokenRange>> ToShards(const RingattnTokens& tokens, int ranks) {
  std::vector<std::vector<TokenRange>> shards(ranks);
  for (int64_t i = 0; i < tokens.range_count; ++i) {
    const int64_t* range = tokens.ranges + 4 * i;
    std::vector<TokenRange>& shard = shards.at(range[0]);
    shard.push_back({range[1], range[2], range[3], internal::CountRows(shard)});
  }
  return shards;
}

absl::Status Prepare(const RingattnJob& job, RingattnPlan& plan) {
  internal::Rank& rank = *plan.owner.rank;
  const int ranks = rank.group().size();
  const AttentionOptions options = {.strategy = static_cast<Strategy>(job.strategy),
                                    .strided = true,
                                    .shards = Shards{.queries = ToShards(job.queries, ranks),
                                                     .keys = ToShards(job.keys, ranks),
                                                     .masks_keys = true}};
  rank.device().CarveWorkspaceFrom(&plan.workspace);
  const absl::Cleanup stop_carving = [&] { rank.device().CarveWorkspaceFrom(nullptr); };
  ASSIGN_OR_RETURN(plan.job, rank.Prepare(plan.spec, options));
  if (plan.spec.block_mask) plan.spec.block_mask->kept = nullptr;
  // The tables are on their way in the device's own queue, and passes will run in others.
  return rank.device().Synchronize();
}

absl::Status RunOn([[maybe_unused]] void* stream, RingattnPlan& plan,
                   const AttentionTensors& tensors) {
#ifdef RINGATTN_CUDA
  if (plan.owner.on_gpu()) {
    kernels::Device& device = plan.owner.rank->device();
    Watchdog* watchdog = plan.owner.watchdog.get();
    kernels::cuda::SetMainQueue(device, static_cast<cudaStream_t>(stream));
    const absl::Cleanup restore = [&] { kernels::cuda::SetMainQueue(device, std::nullopt); };
    if (watchdog != nullptr) watchdog->BeginPass();
    RETURN_IF_ERROR(plan.job.executor->Run(tensors));
    if (watchdog == nullptr) return absl::OkStatus();
    return watchdog->EndPass(kernels::cuda::Activate(device));
  }
#endif
  return plan.job.executor->Run(tensors);
}

}  // namespace
}  // namespace ringattn::binding

namespace binding = ringattn::binding;

const char* ringattn_error() { return binding::last_error.c_str(); }

int ringattn_connect(const RingattnConnection* connection, RingattnRank** rank) {
  return binding::Report([&] {
    const binding::OutsideCapture outside(connection->gpu >= 0);
    auto own = std::make_unique<RingattnRank>();
    RETURN_IF_ERROR(binding::Connect(*connection, *own));
    *rank = own.release();
    return absl::OkStatus();
  });
}

int ringattn_measure_rates(RingattnRank* rank) {
  return binding::Report([&] {
#ifdef RINGATTN_CUDA
    if (rank->watchdog) {  // It counts as a pass, so that a lost peer ends it.
      rank->watchdog->BeginPass();
      RETURN_IF_ERROR(rank->rank->MeasureRates());
      return rank->watchdog->EndPass(ringattn::kernels::cuda::Activate(rank->rank->device()));
    }
#endif
    return rank->rank->MeasureRates();
  });
}

int ringattn_all_gather(RingattnRank* rank, const char* own, int64_t size, char* all) {
  return binding::Report([&]() -> absl::Status {
    ASSIGN_OR_RETURN(
        const std::vector<std::byte> bytes,
        AllGather(rank->rank->device(), rank->rank->group(), std::as_bytes(std::span(own, size))));
    std::memcpy(all, bytes.data(), bytes.size());
    return absl::OkStatus();
  });
}

int64_t ringattn_allocated_bytes(const RingattnRank* rank) {
  return rank->rank->device().allocated_bytes();
}

int ringattn_check([[maybe_unused]] RingattnRank* rank) {
  return binding::Report([&] {
#ifdef RINGATTN_CUDA
    if (rank->watchdog && rank->watchdog->failed()) {
      return absl::UnavailableError("a transfer between GPUs failed or timed out");
    }
#endif
    return absl::OkStatus();
  });
}

void ringattn_abort(RingattnRank* rank) {
  if (auto* transport = rank->rank->group().transport) transport->Abort();
}

void ringattn_close(RingattnRank* rank) {
  const std::unique_ptr<RingattnRank> owned(rank);
#ifdef RINGATTN_CUDA
  if (rank->watchdog) rank->watchdog->Stop();
#endif
}

int ringattn_prepare(RingattnRank* rank, const RingattnJob* job, RingattnPrepared* prepared) {
  return binding::Report([&] {
    const binding::OutsideCapture outside(rank->on_gpu());
    auto plan = std::make_unique<RingattnPlan>(RingattnPlan{*rank, binding::ToSpec(*job)});
    RETURN_IF_ERROR(binding::Prepare(*job, *plan));
    const int64_t bytes = plan->workspace.bytes;
    *prepared = {.workspace_bytes = bytes > 0 ? bytes + binding::kWorkspaceAlignment : 0,
                 .strategy = Name(plan->job.strategy).data(),
                 .sage_obstacle = plan->job.sage_obstacle.c_str()};
    prepared->plan = plan.release();
    return absl::OkStatus();
  });
}

int ringattn_run(RingattnPlan* plan, const DLTensor* q, const DLTensor* k, const DLTensor* v,
                 const DLTensor* out, const DLTensor* lse, const DLTensor* block_mask,
                 const DLTensor* workspace, void* stream) {
  return binding::Report([&]() -> absl::Status {
    const ringattn::AttentionSpec& spec = plan->spec;
    const ringattn::kernels::DeviceInfo& device = plan->owner.rank->device().info();
    const int64_t queries = ringattn::internal::CountRows(plan->job.queries);
    const int64_t keys = ringattn::internal::CountRows(plan->job.keys);
    const auto read = [&](const char* name, const DLTensor* tensor, int64_t rows, int heads,
                          int size) {
      return binding::ToRows(name, tensor, {spec.dtype, rows, heads, size}, device);
    };
    ASSIGN_OR_RETURN(const auto q_rows, read("q", q, queries, spec.heads, spec.head_size));
    ASSIGN_OR_RETURN(const auto k_rows, read("k", k, keys, spec.kv_heads, spec.head_size));
    ASSIGN_OR_RETURN(const auto v_rows, read("v", v, keys, spec.kv_heads, spec.v_head_size));
    ringattn::AttentionTensors tensors = {
        {q_rows.data, q_rows.stride}, {k_rows.data, k_rows.stride}, {v_rows.data, v_rows.stride}};
    ASSIGN_OR_RETURN(tensors.out, read("out", out, queries, spec.heads, spec.v_head_size));
    if (lse != nullptr) {
      ASSIGN_OR_RETURN(
          const auto rows,
          binding::ToRows("lse", lse, {ringattn::DType::kF32, queries, spec.heads, 0}, device));
      if (rows.stride > spec.heads) return absl::InvalidArgumentError("lse has gaps between rows");
      tensors.lse = static_cast<float*>(rows.data);
    }
    if (block_mask != nullptr) {
      const int64_t bytes = ringattn::internal::ShapeOf(spec.block_mask).bytes();
      ASSIGN_OR_RETURN(const std::byte* kept,
                       binding::ToBytes("block_mask", block_mask, bytes, 1, device));
      tensors.block_mask = reinterpret_cast<const uint8_t*>(kept);
    }
    ASSIGN_OR_RETURN(plan->workspace.data,
                     binding::ToBytes("the workspace", workspace, plan->workspace.bytes,
                                      binding::kWorkspaceAlignment, device));
    return binding::RunOn(stream, *plan, tensors);
  });
}

void ringattn_release(RingattnPlan* plan) {
  const binding::OutsideCapture outside(plan->owner.on_gpu());
  delete plan;
}
